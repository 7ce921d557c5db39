"""The privacy rule that limits which threads' text may be recalled for a model."""

from chatagent.models.servers import ProviderTables, describe_server, is_local_address, is_same_server
from chatagent.storage.protocols import ReadableStore


class RecallScope:
    """The threads whose text may be sent to the model `spec`.

    A local model may receive text from any thread, and a remote server only from the threads that already use
    that server. For a LangChain model object, whose address is unknown, `providers` is None. Such a model may
    receive text from the threads whose head records the same model name.
    """

    def __init__(self, store: ReadableStore, spec: str, providers: ProviderTables | None) -> None:
        self._store, self._spec, self._providers = store, spec, providers

    def allows_thread(self, thread_id: str) -> bool:
        """Return whether the model may be sent text from the thread `thread_id`."""
        catalog = self._store.catalog
        if self._providers is None:
            reader = self._store.get_reader(thread_id)
            _, values = reader.load_checkpoint(catalog.get_column(thread_id, "head") or "") or (None, {})
            return (
                isinstance(settings := values.get("settings"), dict) and settings.get("model") == self._spec
            )
        destination = describe_server(self._spec, self._providers)
        if destination is None or is_local_address(destination["address"]):
            return True
        server = catalog.get_metadata(thread_id).server
        return server is not None and is_same_server(server, destination)
