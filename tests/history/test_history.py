"""Tests for the inspector, message versions, the timeline, diffs, references, search and `MessageList`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatagent import ChatError
from chatagent.history.diff import diff_words
from chatagent.history.references import find_message
from chatagent.history.tree import CheckpointTree
from chatagent.presentation.inspection import render_inspection
from chatagent.presentation.timeline import render_timeline_row
from chatagent.records import Step
from chatagent.storage.message_list import MessageList
from chatagent.storage.reader import CheckpointReader
from tests.support.scripted_model import get_texts


def get_reducer_and_effects(inspection, channel_name):
    channel = next(channel for channel in inspection.channels if channel.name == channel_name)
    return channel.reducer, [channel.classify_effect(entry) for entry in channel.diff.entries]


def to_plain_text(lines):
    return "\n".join("".join(span.text for span in line) for line in lines)


def test_inspector_shows_the_effect_of_each_reducer(thread):
    thread.send("a", window=2)
    thread.send("b")
    _, _, _, _, input_step, trim_step, model_step = (thread.inspect(step.id) for step in thread.log())
    assert (input_step.writer, get_reducer_and_effects(input_step, "messages")) == (
        "update_state as __start__",
        ("add_messages", ["appended"]),
    )
    assert trim_step.writer == "node trim"
    assert sorted(get_reducer_and_effects(trim_step, "window")[1]) == ["appended", "trimmed", "trimmed"]
    tokens_channel = next(channel for channel in model_step.channels if channel.name == "tokens")
    assert (tokens_channel.reducer, tokens_channel.before + tokens_channel.writes[0]) == (
        "operator.add",
        tokens_channel.after,
    )

    thread.edit(3, "b c")
    assert get_reducer_and_effects(thread.inspect(), "messages") == ("add_messages", ["replaced"])
    assert get_reducer_and_effects(thread.inspect(), "window") == ("last_n_messages(2)", ["replaced"])
    thread.remove(1)
    assert get_reducer_and_effects(thread.inspect(), "messages")[1] == ["removed"]
    assert "1 RemoveMessage" in to_plain_text(render_inspection(thread.inspect()))


def test_inspector_shows_only_the_writes_of_the_inspected_fork(thread):
    thread.send("a")
    for text in ("first", "second"):
        thread.edit(1, text)
        assert [get_texts(write) for write in thread.inspect().channels[0].writes] == [[text]]
        thread.undo()


def test_versions_are_stepped_through_in_order(thread):
    thread.send("one")
    thread.send("later")
    thread.edit(1, "two", regenerate=True)
    thread.edit(1, "three")
    assert [version.message.content for version in thread.versions(1)] == ["one", "two", "three"]
    assert get_texts(thread.step_version(1, -1)) == ["two", "re: two"]
    assert get_texts(thread.step_version(1, -1)) == ["one", "re: one", "later", "re: later"]
    assert thread.view.get_version_number_and_count(thread.snapshot(), 0) == (1, 3)
    assert thread.step_version(1, -1) is None


def test_versions_of_an_early_message_are_found_in_a_long_thread(chat, home):
    (home / "long.json").write_text(
        str([{"role": "user", "content": f"m{n}"} for n in range(300)]).replace("'", '"')
    )
    thread = chat.thread(chat.import_from(home / "long.json").threads[0])
    original_head = thread.head
    thread.edit(5, "changed")
    assert [version.checkpoint for version in thread.versions(5)] == [original_head, thread.head]


def test_timeline_groups_by_turn_and_branch_names_follow_the_tip(thread):
    thread.send("a")
    thread.name_branch("first")
    thread.send("b")
    tip = thread.head
    thread.edit(1, "A", regenerate=True)
    lines = [
        render_timeline_row(thread.view, row, thread.head, thread.view.get_branch_names())
        for row in thread.view.list_timeline_rows()
    ]
    row_texts = ["".join(span.text for span in line[:2] + line[3:]).strip() for line in lines]
    assert row_texts == ["○ start", "○ a", "├─○ reply re: a", "│ ○ (first) b", "● edit+replay a→A"]
    assert thread.view.resolve_reference("first") == tip
    assert len(thread.view.list_timeline_rows(by_turn=False)) == len(thread.log(all=True))


def test_diff_detects_a_changed_image(chat, thread, home):
    from langchain_core.messages import HumanMessage

    from chatagent.storage.checkpoint_copy import build_checkpoint_config

    (home / "a.png").write_bytes(b"one")
    before = thread.send("look", attach=["a.png"]).after
    fields = before.messages[0].fields
    content = [fields["content"][0], {**fields["content"][1], "base64": "dHdv"}]
    graph = chat.adapter.get_graph(thread.settings).copy({"checkpointer": chat.adapter.saver})
    after = graph.update_state(
        build_checkpoint_config(thread.id), {"messages": [HumanMessage(content, id=fields["id"])]}, "model"
    )
    diff = thread.diff(before.checkpoint, after["configurable"]["checkpoint_id"])
    assert [entry.kind for entry in diff.entries] == ["changed"]
    assert {segment.kind for segment in diff.diff_entry_words(diff.entries[0])} == {
        "same",
        "removed",
        "added",
    }


def test_word_diff_splits_numbers_and_chinese_characters():
    assert diff_words("Budget is ¥60,000", "Budget is ¥90,000") == [
        ("same", "Budget is ¥"), ("removed", "60"), ("added", "90"), ("same", ",000"),
    ]  # fmt: skip
    assert diff_words("我喜欢猫", "我喜欢狗") == [("same", "我喜欢"), ("removed", "猫"), ("added", "狗")]


@given(st.text("ab \n猫", max_size=40), st.text("ab \n猫", max_size=40), st.sampled_from([1, 300]))
def test_word_diff_segments_reconstruct_both_texts(before, after, repeat_count):
    segments = diff_words(before * repeat_count, after * repeat_count)
    assert "".join(text for kind, text in segments if kind != "added") == before * repeat_count
    assert "".join(text for kind, text in segments if kind != "removed") == after * repeat_count


def test_any_reference_resolves_or_raises_an_error_with_a_hint(thread):
    thread.send("a")
    steps, messages = thread.log(), thread.snapshot().messages
    assert [
        thread.view.resolve_reference(name) for name in ("@", "@-0", "@-1", steps[1].id, steps[2].id[-7:])
    ] == [steps[index].id for index in (3, 3, 0, 1, 2)]
    assert [find_message(messages, name) for name in (1, "2", "last", messages[1].id[-6:])] == [0, 1, 1, 1]

    @given(st.text() | st.from_regex(r"@?-?[\d²]{0,30}", fullmatch=True) | st.just("\ud800"))
    def check_reference(reference):
        for resolve, valid_results in (
            (thread.view.resolve_reference, [step.id for step in steps]),
            (lambda name: find_message(messages, name), [0, 1]),
        ):
            try:
                assert resolve(reference) in valid_results
            except ChatError as error:
                assert error.hint

    check_reference()


def test_two_threads_cannot_share_a_name(chat, thread):
    with pytest.raises(ChatError, match="Another thread"):
        chat.thread("other").rename("test")


def test_search_finds_words_on_any_branch_in_any_script(chat, thread):
    thread.send("The quick brown fox")
    original_head = thread.head
    thread.edit(1, "Ёжик живёт в лесу. 我们明天去北京开会。", regenerate=True)
    assert {hit.checkpoint for hit in chat.search("qui fox")} == {original_head}
    for query in ("ежик", "ЛЕС", "北京", "明天 лесу"):
        assert [hit.checkpoint for hit in chat.search(query)] == [thread.head] * 2
    assert chat.search("京北") == []
    assert len(chat.search('"fox" (brown*')) == 2

    @given(st.text() | st.sampled_from(["AND", "NEAR(a b)", "text:fox", "-", '"', "\0", "^", "\ud800"]))
    def check_query_is_literal(query):
        assert all(hit.thread == thread.id for hit in chat.search(query))

    check_query_is_literal()


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 4095, 4096, 4097, 4300])
def test_message_list_behaves_like_a_plain_list(chat, count):
    reader = CheckpointReader(chat.store.db, "t")
    keys = list(range(10_000, 10_000 + count))
    with chat.store.db.transaction():
        stored, shorter = (
            MessageList(reader, levels=reader.objects.carry_full_chunks([key_slice]))
            for key_slice in (keys, keys[:-1])
        )
    assert [stored.get_key(position) for position in range(len(stored))] == keys
    for list_keys in (slice(-1, None), slice(60, 66), slice(3, 9), slice(None, None, -1), slice(5, 2)):
        assert stored[list_keys].items == keys[list_keys]
    assert (stored.list_differing_positions(shorter), shorter.list_differing_positions(stored)) == (
        [count - 1] * bool(count),
        [],
    )


def test_inspector_shows_the_window_size_in_effect_at_each_step(thread):
    thread.send("a")
    thread.send("b")
    thread.configure(window=2)
    thread.edit(1, "A")
    assert get_reducer_and_effects(thread.inspect(), "window") == (
        "last_n_messages(2)",
        ["trimmed", "trimmed"],
    )
    assert get_reducer_and_effects(thread.inspect("@-1"), "window")[0] == "last_n_messages(200, step=100)"


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 1, 1, 1, 2, 5, 99]), st.booleans(), st.integers(-2, 3)), max_size=25
    ),
    st.booleans(),
)
def test_incrementally_updated_rows_match_a_rebuilt_tree(additions, by_turn):
    incremental_tree, steps = CheckpointTree(), []
    for index, (parent_offset, starts_turn, stop_choice) in enumerate(additions):
        parent = str(index - parent_offset) if parent_offset <= index else None
        source = "update" if starts_turn else "loop"
        steps.append(Step(str(index), parent, "", "send", str(index), source, "node", (), 0))
        incremental_tree.add_step(steps[-1])
        if stop_choice >= 0:
            rebuilt_tree = CheckpointTree()
            for step in steps:
                rebuilt_tree.add_step(step)
            options = {"by_turn": by_turn, "stop_at": "2" if stop_choice == 3 else str(index)}
            assert incremental_tree.list_rows(**options) == rebuilt_tree.list_rows(**options)
