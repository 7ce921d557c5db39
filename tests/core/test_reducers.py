"""Tests for the reducers and for `MessagesChannel`."""

import copy
from typing import Annotated, TypedDict, get_args, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import START, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages

from chatagent import ChatState, build_graph, last_n, last_n_messages, reducers
from chatagent.agent.messages_channel import MessagesChannel
from chatagent.history.graph_detection import BUILT_IN_REDUCERS
from chatagent.runtime.adapters.base import get_reducer_names
from tests.support.scripted_model import get_texts

INTEGER_LISTS = st.lists(st.integers(0, 9))
NESTED_VALUES = st.recursive(
    st.integers(), lambda inner: st.dictionaries(st.sampled_from("abc"), inner), max_leaves=8
)
NESTED_DICTS = st.dictionaries(st.sampled_from("abc"), NESTED_VALUES)


@st.composite
def generate_conversation(draw):
    messages = []
    for tool_call_counts in draw(st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=1, max_size=6)):
        messages.append(HumanMessage("q"))
        for call_count in tool_call_counts:
            call_ids = [f"c{len(messages)}-{index}" for index in range(call_count)]
            messages.append(
                AIMessage("", tool_calls=[{"name": "t", "args": {}, "id": call_id} for call_id in call_ids])
            )
            messages += [ToolMessage("r", tool_call_id=call_id) for call_id in call_ids]
        messages.append(AIMessage("a"))
    return [message.model_copy(update={"id": str(index)}) for index, message in enumerate(messages)]


@given(generate_conversation(), st.integers(1, 12))
def test_window_is_the_longest_suffix_of_complete_turns_within_n(messages, n):
    prompt_positions = [position for position, message in enumerate(messages) if message.type == "human"]
    start = next(
        (position for position in prompt_positions if len(messages) - position <= n), prompt_positions[-1]
    )
    reducer, incremental_window = last_n_messages(n), []
    for message in messages:
        incremental_window = reducer(incremental_window, [message])
    assert reducer([], messages) == incremental_window == messages[start:]


def test_last_n_messages_upserts_before_trimming():
    window = [HumanMessage("helo", id="1"), AIMessage("hi", id="2")]
    assert get_texts(last_n_messages(2)(window, HumanMessage("hello", id="1"))) == ["hello", "hi"]
    assert get_texts(window) == ["helo", "hi"]


def test_removing_a_trimmed_message_is_a_no_op():
    window = [HumanMessage("a", id="1")]
    assert last_n_messages(2)(window, [RemoveMessage("trimmed-id")]) == window
    assert last_n_messages(2)(window, [RemoveMessage("1")]) == []


def test_leading_system_message_is_never_trimmed():
    messages = [SystemMessage("rules"), HumanMessage("a"), AIMessage("b"), HumanMessage("c")]
    assert get_texts(last_n_messages(1)([], messages)) == ["rules", "c"]


def test_last_n_and_last_n_messages_work_in_a_user_graph():
    class State(TypedDict):
        window: Annotated[list, last_n_messages(2)]
        seen: Annotated[list, last_n(3)]

    graph = StateGraph(State).add_node("say", lambda state: {"window": [("ai", "c")], "seen": [4]})
    state = graph.add_edge(START, "say").compile().invoke({"window": ["a", "b"], "seen": [1, 2, 3]})
    assert (get_texts(state["window"]), state["seen"]) == (["b", "c"], [2, 3, 4])


@pytest.mark.parametrize("create_reducer", [last_n, last_n_messages])
def test_size_of_zero_raises_value_error(create_reducer):
    with pytest.raises(ValueError, match="at least 1"):
        create_reducer(0)


@given(INTEGER_LISTS, INTEGER_LISTS, INTEGER_LISTS, st.integers(1, 5))
def test_last_n_does_not_depend_on_how_writes_are_grouped(a, b, c, n):
    reducer = last_n(n)
    assert reducer(reducer(a, b), c) == reducer(a, b + c) == (a + b + c)[-n:]


@given(INTEGER_LISTS, INTEGER_LISTS)
def test_ordered_union_preserves_first_occurrence_order(a, b):
    union = reducers.ordered_union(a, b)
    assert union == sorted(set(a + b), key=(a + b).index) == reducers.ordered_union(union, b)


@given(NESTED_DICTS, NESTED_DICTS)
def test_dict_merges_are_pure_and_the_new_value_takes_precedence(old, new):
    before = copy.deepcopy((old, new))
    shallow, deep = reducers.merge_dicts(old, new), reducers.deep_merge(old, new)
    assert (old, new) == before
    assert shallow == old | new
    assert deep.keys() == shallow.keys()
    assert reducers.deep_merge(deep, new) == deep
    for key in old.keys() & new.keys():
        are_both_dicts = isinstance(old[key], dict) and isinstance(new[key], dict)
        assert deep[key].keys() == (old[key] | new[key]).keys() if are_both_dicts else deep[key] == new[key]


@given(st.integers(), st.integers())
def test_maximum_is_commutative_and_returns_the_larger_value(a, b):
    assert reducers.maximum(a, b) == reducers.maximum(b, a) == sorted([a, b])[1]


@given(st.permutations(range(12)), st.integers(0, 12))
def test_append_in_order_is_independent_of_arrival_order(order, split_index):
    results = [{"seq": [n // 4, n % 4]} for n in order]
    merged = reducers.append_in_order(
        reducers.append_in_order([], results[:split_index]), results[split_index:]
    )
    assert [4 * source + rank for source, rank in (result["seq"] for result in merged)] == list(range(12))


def test_built_in_reducer_names_match_the_compiled_graph():
    graph = build_graph("echo", window=7)
    assert get_reducer_names(graph) == {
        name: reducer.format(window=7) for name, reducer in BUILT_IN_REDUCERS.items()
    }
    assert (
        get_args(get_type_hints(ChatState, include_extras=True)["window"])[1].__name__
        == "last_n_messages(40)"
    )


@given(st.lists(st.integers(1, 5), max_size=30), st.integers(5, 20), st.integers(1, 25))
def test_stepped_window_never_exceeds_n_and_trims_only_when_full(turn_lengths, n, step):
    reducer, window, transcript = last_n_messages(n, step), [], []
    for message in (
        message_class("x")
        for length in turn_lengths
        for message_class in [HumanMessage, *[AIMessage] * (length - 1)]
    ):
        before, window = window, reducer(window, [message])
        transcript.append(window[-1])
        assert (window == transcript[-len(window) :], len(window) <= n, window[0].type) == (
            True,
            True,
            "human",
        )
        dropped_count = len(before) + 1 - len(window)
        has_one_turn = [window_message.type for window_message in window].count("human") == 1
        assert dropped_count == 0 if len(before) < n else dropped_count >= min(step, n) or has_one_turn
        assert reducer(window, []) == window


_IDS = st.sampled_from("abcdefg")
_MESSAGE_WRITES = st.one_of(
    st.builds(lambda text, id_: HumanMessage(text, id=id_), st.sampled_from("xy"), _IDS),
    (_IDS | st.just(REMOVE_ALL_MESSAGES)).map(RemoveMessage),
    st.builds(lambda id_: {"role": "user", "content": "z", "id": id_}, _IDS),
)


@settings(max_examples=300)
@given(
    st.lists(_IDS, unique=True), st.lists(st.lists(_MESSAGE_WRITES, max_size=3) | _MESSAGE_WRITES, max_size=2)
)
def test_messages_channel_is_equivalent_to_add_messages(ids, writes):
    def apply_writes(channel_class):
        channel = channel_class(list, add_messages).from_checkpoint(
            initial_messages := [HumanMessage("old", id=id_) for id_ in ids]
        )
        try:
            (channel_copy := channel.copy()).update(writes[:1])
            has_changed, first_value = channel.update(writes), channel.get()
            if "Remove" not in repr(writes):
                channel.update(writes)
            return (
                channel_copy.get(),
                has_changed,
                first_value,
                channel.get(),
                [message.id for message in initial_messages],
            )
        except ValueError as error:
            return str(error)

    assert apply_writes(MessagesChannel) == apply_writes(BinaryOperatorAggregate)
