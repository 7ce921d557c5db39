"""Listing the fields of a graph's schemas, and validating JSON values against those schemas."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.messages import AnyMessage, convert_to_messages
from langgraph.graph.state import CompiledStateGraph
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from chatagent.checkpoint import langgraph_compat
from chatagent.core.time_travel import Graph
from chatagent.debugger.graph_options import SchemaField
from chatagent.errors import UsageError, describe_exception
from chatagent.records import Message


def list_context_fields(graph: Graph) -> list[SchemaField]:
    """Return the fields of the graph's context schema, or an empty list if it has none."""
    return _list_schema_fields(graph.context_schema, trust_required=True)


def list_input_fields(graph: Graph) -> list[SchemaField]:
    """Return the fields of the graph's input schema. A channel with a reducer is never required.

    A graph whose input is a single value, such as an entrypoint, has one field with an empty name.
    """
    if not has_keyed_state(graph):
        return [SchemaField("", _format_annotation(_get_root_input_type(graph)), True)]
    assert isinstance(graph, CompiledStateGraph)
    schema = graph.builder.input_schema
    # Nearly every TypedDict state declares all its keys as required, although nodes set most of them.
    fields = _list_schema_fields(schema, trust_required=schema is not graph.builder.state_schema)
    channels = langgraph_compat.get_state_channels(graph)
    return [
        field._replace(required=field.required and not has_reducer(channels[field.name]))
        for field in fields
        if field.name in channels
    ]


def has_keyed_state(graph: Graph) -> bool:
    """Return whether the graph's state consists of named channels, rather than a single root value."""
    return isinstance(graph, CompiledStateGraph) and langgraph_compat.ROOT not in graph.channels


def has_reducer(channel: Any) -> bool:
    """Return whether `channel` combines each write with its value through a reducer."""
    return hasattr(channel, "operator") or hasattr(channel, "reducer")


def validate_input(graph: Graph, graph_input: Any) -> Any:
    """Return `graph_input` converted to the types of the graph's input schema.

    Raises:
        UsageError: The input is None, has a value of the wrong type, or has an unknown key, which LangGraph
            would silently drop.
    """
    if graph_input is None:
        raise UsageError(
            "The input is null, which LangGraph interprets as a resume.", "Use `resume` instead."
        )
    if not has_keyed_state(graph):
        return validate_value("The input", _get_root_input_type(graph), graph_input)
    if isinstance(graph_input, BaseModel):
        return graph_input
    field_names = [field.name for field in list_input_fields(graph)]
    hint = f"Its keys are {', '.join(field_names)}."
    if not isinstance(graph_input, dict):
        raise UsageError("This graph's input must be a JSON object.", hint)
    if unknown_keys := sorted(graph_input.keys() - field_names):
        raise UsageError(f"This graph takes no input `{unknown_keys[0]}`.", hint)
    # A write to a reducer need not have the type of the channel's value.
    return {
        name: value if has_reducer(graph.channels[name]) else validate_channel_value(graph, name, value)
        for name, value in graph_input.items()
    }


def validate_context(graph: Graph, context: Any) -> Any:
    """Return the runtime `context`, converted to the graph's context schema if it is a dict.

    Raises:
        UsageError: `context` has an unknown key, or does not match the schema.
    """
    schema, fields = graph.context_schema, list_context_fields(graph)
    if context is None:  # LangGraph's server applies the schema's defaults, and templates rely on that
        return {} if fields and not any(field.required for field in fields) else None
    if not (fields and isinstance(context, dict)):
        return context
    if unknown_keys := sorted(context.keys() - {field.name for field in fields}):
        field_names = ", ".join(field.name for field in fields)
        raise UsageError(f"This graph's context has no `{unknown_keys[0]}`.", f"It has {field_names}.")
    return validate_value("The context", schema, context)


def validate_channel_value(graph: Graph, name: str, value: Any) -> Any:
    """Return `value` converted to the type of the channel `name`, or raise `UsageError`."""
    channel: Any = graph.channels[name]
    return validate_value(f"`{name}`", channel.ValueType, value)


def validate_value(label: str, annotation: Any, value: Any) -> Any:
    """Return `value` converted to the type `annotation`, or raise a `UsageError` that starts with `label`.

    None, and a value of a type that pydantic cannot validate, are returned unchanged.
    """
    if value is None:
        return None
    try:
        return TypeAdapter(annotation).validate_python(
            value, extra="allow" if _has_typed_dict(annotation) else None
        )
    except PydanticUserError:  # pydantic cannot validate this type, and LangGraph would not either
        return value
    except ValidationError as error:
        first_error = error.errors()[0]
        location = f" at {'.'.join(map(str, first_error['loc']))}" if first_error["loc"] else ""
        raise UsageError(f"{label} does not match its schema{location}: {first_error['msg']}.") from None


def parse_messages(value: Any, existing_messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Parse `value`, a list of messages in the JSON format of `History.state`.

    An item with the ID and role of one of `existing_messages` updates that message's content and tool calls.
    The message's other fields, which the JSON omits, are preserved.

    Raises:
        UsageError: `value` is not a list of messages.
    """
    if not isinstance(value, list):
        raise UsageError(
            "Messages must be a JSON list.", """For example: [{"role": "user", "content": "hi"}]"""
        )
    existing_by_id = {message.id: message for message in existing_messages}
    try:
        return [
            _parse_message(item, existing_by_id.get(item.get("id")) if isinstance(item, dict) else None)
            for item in value
        ]
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise UsageError(
            f"An item of the list is not a message ({describe_exception(error)[:200]})."
        ) from None


def _parse_message(item: Any, existing_message: AnyMessage | None) -> Any:
    if existing_message is None:
        return convert_to_messages([item])[0]
    existing_json = Message.from_langchain(existing_message).to_json()
    if item.get("role") != existing_json["role"]:
        return convert_to_messages([item])[0]
    changes = {"content": item["content"]} if item["content"] != existing_json["content"] else {}
    if item.get("tool_calls") != existing_json.get("tool_calls"):
        changes["tool_calls"] = vars(convert_to_messages([item])[0])["tool_calls"]
    return existing_message.model_copy(update=changes) if changes else existing_message


def _get_root_input_type(graph: Graph) -> Any:
    channel: Any = graph.channels.get(langgraph_compat.ROOT) or graph.channels.get(langgraph_compat.START)
    return channel.ValueType if channel else Any


def _has_typed_dict(annotation: Any) -> bool:
    """Return whether `annotation` contains a TypedDict, whose undeclared keys pydantic drops by default."""
    # `typing.is_typeddict` does not recognize the TypedDict of typing_extensions, which many graphs use.
    return hasattr(annotation, "__required_keys__") or any(map(_has_typed_dict, get_args(annotation)))


def _list_schema_fields(schema: Any, trust_required: bool) -> list[SchemaField]:
    """Return the fields of a pydantic model, a dataclass or a TypedDict.

    Unless `trust_required` is set, every key of a TypedDict is reported as optional.
    """
    schema = get_origin(schema) or schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return [
            SchemaField(name, _format_annotation(field.annotation), field.is_required())
            for name, field in schema.model_fields.items()
        ]
    try:
        types = get_type_hints(schema) if isinstance(schema, type) else {}
    except NameError:  # an annotation uses a name that is imported only for type checking
        types = schema.__annotations__
    if dataclasses.is_dataclass(schema):
        missing = dataclasses.MISSING
        return [
            SchemaField(
                field.name,
                _format_annotation(types[field.name]),
                field.default is missing and field.default_factory is missing,
            )
            for field in dataclasses.fields(schema)
            if field.init
        ]
    required_names = getattr(schema, "__required_keys__", ()) if trust_required else ()
    return [
        SchemaField(name, _format_annotation(annotation), name in required_names)
        for name, annotation in types.items()
    ]


def _format_annotation(annotation: Any) -> str:
    """Return `annotation` as text, without module prefixes."""
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    return re.sub(r"\b(?:\w+\.)+(?=[A-Za-z])", "", text)
