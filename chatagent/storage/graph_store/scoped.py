"""One graph's view of the shared graph store. `write_log.py` describes the layout."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)

from chatagent.storage.graph_store.write_log import LogKey, get_scope_labels, is_scope_label

_NO_LIMIT = 2**31 - 1


class ScopedStore(BaseStore):
    """A store that isolates one graph's items in the shared store `inner`, and logs each write.

    Reads return the graph's own items and the unscoped items, which belong to no graph. Puts go to the
    graph's own scope. `get_checkpoint_id` returns the ID of the checkpoint in `thread_id` that the running
    step started from.
    """

    supports_ttl = True

    def __init__(
        self,
        inner: BaseStore,
        graph_identity: str,
        thread_id: str,
        get_checkpoint_id: Callable[[], str | None],
    ) -> None:
        self._inner, self._labels = inner, get_scope_labels(graph_identity)
        self._thread_id, self._get_checkpoint_id = thread_id, get_checkpoint_id

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `ops` and return their results. As in LangGraph's stores, all reads precede all writes."""
        ops = list(ops)
        results = [None if isinstance(op, PutOp) else self._run_read_op(op) for op in ops]
        last_puts = {(op.namespace, op.key): op for op in ops if isinstance(op, PutOp)}
        if last_puts:
            origin = LogKey(self._thread_id, self._get_checkpoint_id() or "", time.time_ns())
            self._apply_puts(last_puts.values(), origin)
        return results

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `batch` on another thread."""
        return await asyncio.to_thread(self.batch, ops)

    def adopt_writes(self, previous_identity: str, *, all_threads: bool) -> None:
        """Copy the logged writes of the graph `previous_identity`, except to items that this graph has.

        Only this thread's writes are copied, unless `all_threads` is true.
        """
        entries = self._search_all((get_scope_labels(previous_identity).log,))
        writes = ((LogKey(*json.loads(entry.key)), entry) for entry in entries)
        missing_puts = [
            (origin, PutOp(entry.namespace[1:], entry.value["key"], entry.value["value"]))
            for origin, entry in writes
            if (all_threads or origin.thread_id == self._thread_id)
            and self._inner.get((self._labels.items, *entry.namespace[1:]), entry.value["key"]) is None
        ]
        for origin, put in sorted(missing_puts, key=lambda pair: pair[0].time_ns):
            self._apply_puts([put], origin)

    def _apply_puts(self, puts: Iterable[PutOp], origin: LogKey) -> None:
        """Apply `puts` and their log items in one batch.

        A delete also removes the item's log items, and any unscoped item with the same namespace and key.
        """
        ops: list[Op] = []
        for time_ns, put in zip(count(origin.time_ns), puts, strict=False):
            log_namespace = (self._labels.log, *put.namespace)
            ops.append(put._replace(namespace=(self._labels.items, *put.namespace)))
            if put.value is not None:
                log_key = json.dumps(origin._replace(time_ns=time_ns))
                ops.append(
                    PutOp(log_namespace, log_key, {"key": put.key, "value": put.value}, False, put.ttl)
                )
                continue
            entries = self._search_all(log_namespace, {"key": put.key})
            ops += [
                PutOp(log_namespace, entry.key, None) for entry in entries if entry.namespace == log_namespace
            ]
            ops += [put] if _is_unscoped(put.namespace) else []
        self._inner.batch(ops)

    def _run_read_op(self, op: GetOp | SearchOp | ListNamespacesOp) -> Result:
        """Run a read in this graph's scope. A scoped item shadows an unscoped item with the same key."""
        if isinstance(op, SearchOp):
            return self._search_items(op)
        if isinstance(op, ListNamespacesOp):
            return self._list_namespaces(op)
        item: Item | None = self._run_inner_op(op._replace(namespace=(self._labels.items, *op.namespace)))
        if item:
            return _remove_label(item)
        return self._run_inner_op(op) if _is_unscoped(op.namespace) else None

    def _search_items(self, op: SearchOp) -> list[SearchItem]:
        """Return the requested page of matching scoped and unscoped items, most recently updated first."""
        end = op.offset + op.limit
        scoped_op = op._replace(
            namespace_prefix=(self._labels.items, *op.namespace_prefix), offset=0, limit=end
        )
        items = list(map(_remove_label, self._run_inner_op(scoped_op)))
        for namespace in self._list_unscoped_prefixes(op.namespace_prefix):
            for item in self._run_inner_op(
                op._replace(namespace_prefix=namespace, offset=0, limit=_NO_LIMIT)
            ):
                if (
                    self._inner.get((self._labels.items, *item.namespace), item.key, refresh_ttl=False)
                    is None
                ):
                    items.append(item)
        return sorted(items, key=lambda item: item.updated_at, reverse=True)[op.offset : end]

    def _list_unscoped_prefixes(self, prefix: tuple[str, ...]) -> list[tuple[str, ...]]:
        """Return the namespace prefixes that cover the unscoped items under `prefix`."""
        prefixes = [prefix] if prefix else self._inner.list_namespaces(max_depth=1, limit=_NO_LIMIT)
        return list(filter(_is_unscoped, prefixes))

    def _list_namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        """Return the requested page of matching scoped and unscoped namespaces, without scope labels."""
        conditions = op.match_conditions or ()
        scoped_conditions = [
            MatchCondition("prefix", (self._labels.items,)),
            *(
                MatchCondition(kind, (self._labels.items, *path) if kind == "prefix" else ("*", *path))
                for kind, path in conditions
            ),
        ]
        scoped = self._run_inner_op(ListNamespacesOp(tuple(scoped_conditions), None, _NO_LIMIT))
        unscoped = filter(_is_unscoped, self._run_inner_op(ListNamespacesOp(conditions, None, _NO_LIMIT)))
        namespaces = {path[: op.max_depth] for path in (*(namespace[1:] for namespace in scoped), *unscoped)}
        return sorted(namespaces)[op.offset : op.offset + op.limit]

    def _search_all(self, prefix: tuple[str, ...], filter: dict[str, Any] | None = None) -> list[SearchItem]:
        return self._inner.search(prefix, filter=filter, limit=_NO_LIMIT, refresh_ttl=False)

    def _run_inner_op(self, op: Op) -> Any:
        return self._inner.batch([op])[0]


def _is_unscoped(namespace: tuple[str, ...]) -> bool:
    return not (namespace and is_scope_label(namespace[0]))


def _remove_label[T: Item](item: T) -> T:
    """Remove the scope label from `item`'s namespace in place, and return `item`."""
    item.namespace = item.namespace[1:]
    return item
