"""Tests for `ContextPolicy` on plain lists of messages, with no settings, graph or database."""

import subprocess
import sys
from collections.abc import Sequence

from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from chatagent import last_n_messages
from chatagent.context.conversation_state import ConversationState
from chatagent.context.policy import ContextPolicy
from chatagent.core.state import build_window_update
from chatagent.records import LEFT_OUT, PINNED, Message


class LazyTranscript(Sequence):
    """Alternating prompts and replies whose IDs are their positions. `read_count` counts the accesses."""

    def __init__(self, length):
        self.length, self.read_count = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, position):
        position = range(self.length)[position]
        self.read_count += 1
        message_type = "ai" if position % 2 else "human"
        return Message.from_fields({"type": message_type, "id": str(position), "content": "word " * 100})


def select_positions(policy, transcript, marks):
    window = [transcript[position] for position in policy.select_window(transcript)]
    request = policy.build_request(ConversationState(transcript, int, marks), window)
    return [int(message.id) for message in request.messages]


def convert_to_records(messages):
    return [Message.from_fields(vars(message)) for message in messages]


def test_pinned_turns_are_added_and_left_out_messages_are_dropped():
    marks = {"1": PINNED, "7": LEFT_OUT}
    assert select_positions(ContextPolicy(window_size=3), LazyTranscript(9), marks) == [0, 1, 6, 8]


def test_the_token_budget_drops_pinned_turns_last_and_never_the_last_turn():
    selections = [
        select_positions(ContextPolicy(window_size=99, token_budget=budget), LazyTranscript(7), {"0": PINNED})
        for budget in range(1, 2000, 50)
    ]
    assert list(dict.fromkeys(map(tuple, selections))) == [(6,), (0, 1, 6), (0, 1, 4, 5, 6), tuple(range(7))]


def test_the_number_of_messages_read_is_independent_of_the_transcript_length():
    policy = ContextPolicy(window_size=20, window_step=10, token_budget=2000)
    short, long = LazyTranscript(101), LazyTranscript(1_000_001)
    for transcript in (short, long):
        select_positions(policy, transcript, {"0": PINNED})
    assert short.read_count == long.read_count


@given(
    st.lists(st.sampled_from([HumanMessage, AIMessage, SystemMessage]), min_size=1, max_size=20),
    st.integers(1, 8),
    st.integers(1, 8),
    st.data(),
)
def test_the_selected_window_matches_the_reducer(message_classes, window_size, window_step, data):
    messages = [message_class("text", id=str(index)) for index, message_class in enumerate(message_classes)]
    reducer = last_n_messages(window_size, window_step)
    stored_window = reducer([], messages[: data.draw(st.integers(0, len(messages)))])
    if data.draw(st.booleans()):
        del messages[data.draw(st.integers(0, len(messages) - 1))]
    expected = reducer(stored_window, build_window_update(messages, stored_window))

    policy = ContextPolicy(window_size=window_size, window_step=window_step)
    positions = policy.select_window(convert_to_records(messages), convert_to_records(stored_window))
    assert [messages[position] for position in positions] == expected


def test_selecting_a_window_imports_neither_langgraph_nor_langchain():
    program = (
        "import sys\n"
        "from chatagent.context.policy import ContextPolicy\n"
        "ContextPolicy(window_size=1).select_window([])\n"
        "assert not {'langgraph', 'langchain_core'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
