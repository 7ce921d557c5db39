"""A serializer that loads a user's classes without configuration, while treating stored data as untrusted.

Stored data can name any callable. Unless a class is on an allowlist, it is loaded only if the program has
already imported it and it only holds data: a Pydantic model, a dataclass, a named tuple, an enum or a path,
for example. No other module is imported, and no other function is called.
"""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from enum import Enum
from importlib import import_module
from pathlib import PurePath
from typing import Any, Self
from weakref import WeakValueDictionary

import ormsgpack
from langchain_core.runnables import Runnable
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from chatagent.checkpoint import langgraph_compat
from chatagent.errors import UnloadableState, describe_exception

QualifiedName = tuple[str, str]  # module name, class name
(
    _SINGLE_ARGUMENT_CODE,
    _POSITIONAL_ARGUMENTS_CODE,
    _KEYWORD_ARGUMENTS_CODE,
    _METHOD_CODE,
    _PYDANTIC_V1_CODE,
    _PYDANTIC_V2_CODE,
) = range(6)  # LangGraph's MessagePack extension codes
# Classes defined inside a function or a class, which cannot be looked up in their module by name.
_nested_classes: WeakValueDictionary[QualifiedName, type] = WeakValueDictionary()


class UserClassSerializer(JsonPlusSerializer):
    """A `JsonPlusSerializer` that writes the same bytes, and also loads imported data-only classes."""

    def __init__(self, allowlist: frozenset[QualifiedName] = frozenset()) -> None:
        super().__init__(allowed_msgpack_modules=list(allowlist) or None)
        self._allowlist, self._internals = allowlist, langgraph_compat.load_msgpack_internals()

    def with_msgpack_allowlist(self, extra_allowlist: Iterable[tuple[str, ...] | type]) -> Self:
        """Return a serializer that may also import and load the classes in `extra_allowlist`, of any kind."""
        names = {
            (entry.__module__, entry.__name__)
            if isinstance(entry, type)
            else (".".join(entry[:-1]), entry[-1])
            for entry in extra_allowlist
        }
        return self if names <= self._allowlist else type(self)(self._allowlist | names)

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Return the encoding and data of `obj`, and register its nested classes for loading."""
        if obj is None or isinstance(obj, bytes | bytearray):
            return super().dumps_typed(obj)
        try:
            return "msgpack", ormsgpack.packb(
                obj, default=self._encode_object, option=self._internals.options
            )
        except ormsgpack.MsgpackEncodeError:
            return super().dumps_typed(obj)  # which raises a more descriptive error

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Deserialize the `(encoding, bytes)` pair `data`.

        Raises:
            UnloadableState: A stored class is unavailable, is not allowed, or rejects the stored fields.
        """
        return self._unpack_msgpack(data[1]) if data[0] == "msgpack" else super().loads_typed(data)

    def _encode_object(self, value: Any) -> Any:
        self._register_nested_classes(value)
        return self._internals.encode_object(value)

    def _register_nested_classes(self, value: Any) -> None:
        """Record the class of `value` and of its descendants, if defined inside a function or a class.

        This recurses because LangGraph encodes the objects inside a dataclass without calling
        `_encode_object`.
        """
        value_type = type(value)
        if isinstance(value, dict | list | tuple | set | frozenset):
            children: Iterable[Any] = value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value_type):
            children = (getattr(value, field.name) for field in dataclasses.fields(value))
        else:
            children = ()
        if value_type.__qualname__ != value_type.__name__:
            _nested_classes[value_type.__module__, value_type.__name__] = value_type
        for child in children:
            self._register_nested_classes(child)

    def _unpack_msgpack(self, data: bytes) -> Any:
        failures: list[UnloadableState] = []

        def decode_or_record_failure(code: int, payload: bytes) -> Any:
            try:
                return self._decode_extension(code, payload)
            except UnloadableState as error:
                failures.append(error)  # ormsgpack would replace an error raised here with its own
                return None

        value = ormsgpack.unpackb(data, ext_hook=decode_or_record_failure, option=ormsgpack.OPT_NON_STR_KEYS)
        if failures:
            raise failures[0]
        return value

    def _decode_extension(self, code: int, data: bytes) -> Any:
        """Return the object that the MessagePack extension with this `code` and `data` encodes."""
        if code == langgraph_compat.DELTA_SNAPSHOT_CODE:
            return self._internals.create_delta_snapshot(self._unpack_msgpack(data))
        if code > _PYDANTIC_V2_CODE:  # an extension that contains no other object, such as an array
            return super().loads_typed(("msgpack", ormsgpack.packb(ormsgpack.Ext(code, data))))
        module, name, arguments, *_ = self._unpack_msgpack(data)
        cls = self._resolve_class((module, name), code)
        try:
            return (
                self._internals.create_send(arguments)
                if (module, name) == _SEND_CLASS_NAME
                else _construct_object(cls, code, arguments)
            )
        except Exception as error:
            reason = describe_exception(error)
            cause = f"A stored {module}.{name} does not match the class's current definition ({reason})."
            raise UnloadableState(cause) from error

    def _resolve_class(self, name: QualifiedName, code: int) -> Any:
        """Return the class `name` if it may be loaded from extension `code`, or raise `UnloadableState`."""
        if name in self._internals.safe_types or name in self._allowlist:
            # An allowlist entry that was passed as a class object may not be importable.
            return (
                _get_imported_class(name)
                or _nested_classes.get(name)
                or getattr(import_module(name[0]), name[1])
            )
        if self._internals.is_strict:
            reason = "LANGGRAPH_STRICT_MSGPACK is set and the class is not on an allowlist"
        elif (
            cls := _nested_classes.get(name) or _get_imported_class(name) or _find_nested_class(name)
        ) is None:
            reason = "no such class has been imported"
        elif _is_data_only_class(cls, code):
            return cls
        else:
            reason = "that is not a data-only class"
        hint = "Import the class first or, if you trust it, pass it to the saver's `with_allowlist`."
        raise UnloadableState(f"The stored state has a {'.'.join(map(str, name))}, but {reason}.", hint)


_SEND_CLASS_NAME = "langgraph.types", "Send"


def _construct_object(cls: Any, code: int, arguments: Any) -> Any:
    """Instantiate `cls` from its stored `arguments`, with the calling convention of extension `code`."""
    if code == _SINGLE_ARGUMENT_CODE:
        return cls(arguments)
    if code == _POSITIONAL_ARGUMENTS_CODE:
        return cls(*arguments)
    if code == _METHOD_CODE:  # ignore the stored method name: LangGraph writes only `fromisoformat`
        return cls.fromisoformat(arguments)
    if code == _KEYWORD_ARGUMENTS_CODE:
        return _construct_dataclass(cls, arguments) if dataclasses.is_dataclass(cls) else cls(**arguments)
    try:
        return cls(**arguments)
    except Exception:
        # Skip validation, as LangGraph does: the model may have been built or mutated without it.
        return (cls.model_construct if code == _PYDANTIC_V2_CODE else cls.construct)(**arguments)


def _construct_dataclass(cls: Any, field_values: dict[str, Any]) -> Any:
    """Instantiate the dataclass `cls`, assigning its `init=False` fields after construction."""
    non_init_names = {field.name for field in dataclasses.fields(cls) if not field.init}
    instance = cls(**{name: value for name, value in field_values.items() if name not in non_init_names})
    for name in non_init_names & field_values.keys():
        object.__setattr__(instance, name, field_values[name])
    return instance


def _is_data_only_class(cls: Any, code: int) -> bool:
    """Return whether `cls` is a plain data type of the kind that LangGraph stores with extension `code`."""
    # A chat model is a Pydantic model too, so exclude every `Runnable`.
    if not isinstance(cls, type) or issubclass(cls, Runnable):
        return False
    if code == _SINGLE_ARGUMENT_CODE:
        return issubclass(cls, Enum | set | frozenset | deque) or hasattr(cls, "get_secret_value")
    if code == _POSITIONAL_ARGUMENTS_CODE:
        return issubclass(cls, PurePath | date | timedelta)
    if code == _METHOD_CODE:
        return issubclass(cls, datetime)
    if code == _KEYWORD_ARGUMENTS_CODE:
        return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    return hasattr(cls, "model_construct" if code == _PYDANTIC_V2_CODE else "__fields__")


def _get_imported_class(name: QualifiedName) -> Any:
    """Return the module-level object `name` if its module is imported, or None.

    This avoids `getattr`, because a module's `__getattr__` may import other modules.
    """
    module = sys.modules.get(name[0])
    return vars(module).get(name[1]) if module else None


def _find_nested_class(name: QualifiedName) -> type | None:
    """Search all live classes for `name`, and return the match if there is exactly one.

    This finds a class that is defined inside a function or a class, and that an earlier process stored.
    """
    matches = {cls for cls in _iter_all_classes() if (cls.__module__, cls.__name__) == name}
    if len(matches) != 1:
        return None
    _nested_classes[name] = candidate = matches.pop()
    return candidate


def _iter_all_classes() -> Iterator[type]:
    stack, seen_ids = [object], set[int]()
    while stack:
        yield (cls := stack.pop())
        stack += (
            unseen := [subclass for subclass in type.__subclasses__(cls) if id(subclass) not in seen_ids]
        )
        seen_ids.update(map(id, unseen))
