"""A thread's record of the branches that were pruned, so that importing it again does not restore them."""

from collections.abc import Iterable

from chatagent.storage.catalog import Catalog

# Only the suffix of a checkpoint ID is stored, because a later release's importer may generate a different
# timestamp prefix.
ID_SUFFIX_LENGTH = 15


def get_id_suffix(checkpoint_id: str) -> str:
    """Return the last `ID_SUFFIX_LENGTH` hexadecimal digits of `checkpoint_id`."""
    return checkpoint_id.replace("-", "")[-ID_SUFFIX_LENGTH:]


def load_pruned_suffixes(catalog: Catalog, thread_id: str) -> set[str]:
    """Return the ID suffix of the first checkpoint of each pruned branch."""
    return set(catalog.get_metadata(thread_id).pruned_suffixes)


def record_pruned_branches(catalog: Catalog, thread_id: str, first_checkpoint_ids: Iterable[str]) -> None:
    """Record branches as pruned, given the ID of each branch's first checkpoint."""
    with catalog.edit_metadata(thread_id) as metadata:
        suffixes = map(get_id_suffix, first_checkpoint_ids)
        metadata.pruned_suffixes = sorted({*metadata.pruned_suffixes, *suffixes})
