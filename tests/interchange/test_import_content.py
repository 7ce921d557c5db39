"""Tests that the visible content of ChatGPT and Claude exports is imported as text or counted as omitted."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from chatagent import Chat, ChatError
from chatagent.interchange.importers import artifacts, chatgpt_canvas
from tests.support.interchange import (
    build_artifact_update,
    build_claude_export,
    build_tool_use,
    format_document,
    import_content,
    iter_json_paths,
    list_branch_texts,
)
from tests.support.scripted_model import get_texts

WEB_PAGE, OTHER_WEB_PAGE = (
    {"title": name.title(), "url": f"https://{name}.test/p"} for name in ("gulls", "terns")
)
LINK, OTHER_LINK = "[Gulls](https://gulls.test/p)", "[Terns](https://terns.test/p)"


def build_widget_marker(*parts):
    return (
        "\ue200"
        + "\ue202".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
        + "\ue201"
    )


def build_message(role, *parts, recipient="all", content_type="text", **metadata):
    content = {"content_type": content_type, "parts": list(parts)}
    return {"author": {"role": role}, "content": content, "recipient": recipient, "metadata": metadata}


def build_chatgpt_export(*messages, parents=()):
    """Return a ChatGPT export in which each message follows the previous one, or its entry in `parents`."""
    parents = {index: index - 1 for index in range(1, len(messages))} | dict(parents)
    mapping = {
        f"n{index}": {"parent": f"n{parents[index]}" if index else None, "message": message}
        for index, message in enumerate(messages)
    }
    return [{"id": "gpt", "mapping": mapping}]


def build_canvas_creation(text, textdoc_id="d1", name="List", kind="document"):
    call = json.dumps({"name": name, "type": kind, "content": text})
    result = build_message("tool", "Created.", canvas={"textdoc_id": textdoc_id, "version": 1})
    return build_message("assistant", call, recipient="canmore.create_textdoc"), result


def build_canvas_update(*changes, **canvas):
    updates = [dict(zip(("pattern", "replacement", "multiple"), change, strict=False)) for change in changes]
    call = build_message("assistant", json.dumps({"updates": updates}), recipient="canmore.update_textdoc")
    return call, build_message("tool", "Updated.", canvas=canvas)


def build_artifact_creation(text, **extra_arguments):
    return build_tool_use(
        "artifacts",
        id="a",
        command="create",
        type="text/markdown",
        title="List",
        content=text,
        **extra_arguments,
    )


def get_last_message(chat):
    return chat.history().snapshot().messages[-1]


PROMPT, REPLY = build_message("user", "Go on"), build_message("assistant", "Done.")
CITATION_MARKER = build_widget_marker("cite", "turn0search1")
SEARCH_RESULT_GROUPS = [
    {"entries": [WEB_PAGE | {"ref_id": {"turn_index": 0, "ref_type": "search", "ref_index": 1}}]}
]


def build_reference_metadata(marker, **fields):
    return {"content_references": [{"matched_text": marker, **fields}]}


NEWS_MARKER, FILE_CITATION_MARKER = (
    build_widget_marker("navlist", "More", "turn0news1"),
    build_widget_marker("filecite", "turn0file0"),
)
MARKER_CASES = [
    (f"By {build_widget_marker('entity', ['people', 'Io Marsh', 'poet'])}.", {}, "By Io Marsh.", {}),
    (build_widget_marker("product_entity", ["turn0product1", "Kite 2"]), {}, "Kite 2", {}),
    (
        build_widget_marker("url", "a [b]", "https://x.test/a (b)"),
        {},
        r"[a \[b\]](https://x.test/a%20%28b%29)",
        {},
    ),
    (
        build_widget_marker("video", "Watch", "turn0search1"),
        {"search_result_groups": SEARCH_RESULT_GROUPS},
        f"[Watch]({WEB_PAGE['url']})",
        {},
    ),
    (
        f"\ue203So.\ue204{CITATION_MARKER}",
        {"search_result_groups": SEARCH_RESULT_GROUPS},
        f"So. ({LINK})",
        {},
    ),
    (
        f"So. {CITATION_MARKER}",
        build_reference_metadata(
            CITATION_MARKER, items=[WEB_PAGE | {"supporting_websites": [OTHER_WEB_PAGE]}]
        ),
        f"So. ({LINK}, {OTHER_LINK})",
        {},
    ),
    (
        "So. citeturn0search1",
        build_reference_metadata(CITATION_MARKER, items=[WEB_PAGE]),
        f"So. ({LINK})",
        {},
    ),
    (
        "So.",
        build_reference_metadata(" ", type="sources_footnote", sources=[WEB_PAGE]),
        f"So.\n\nSources:\n\n- {LINK}",
        {},
    ),
    (f"So.{CITATION_MARKER}", {}, "So.", {"citation": 1}),
    (f"So.{CITATION_MARKER}", build_reference_metadata(CITATION_MARKER, type="hidden"), "So.", {}),
    (
        f"So.{FILE_CITATION_MARKER}",
        build_reference_metadata(FILE_CITATION_MARKER, type="file", name="log.pdf"),
        "So. (log.pdf)",
        {},
    ),
    (
        "🐦 a【1†source】 b【2:0†L3-L9】",
        {"citations": [{"start_ix": 17, "metadata": OTHER_WEB_PAGE}, {"start_ix": 4, "metadata": WEB_PAGE}]},
        f"🐦 a ({LINK}) b ({OTHER_LINK})",
        {},
    ),
    ("【見出し】 a【1†source】", {}, "【見出し】 a", {"citation": 1}),
    (
        NEWS_MARKER,
        build_reference_metadata(NEWS_MARKER, items=[WEB_PAGE, OTHER_WEB_PAGE]),
        f"More\n\n- {LINK}\n- {OTHER_LINK}",
        {},
    ),
    (build_widget_marker("products", {"selections": [["turn0product1", "Kite 2"]]}), {}, "- Kite 2", {}),
    (
        build_widget_marker("image_group", {"query": ["gull", "tern"]}),
        {},
        "[images: gull, tern]",
        {"image": 1},
    ),
    (build_widget_marker("genui", {"math_block_widget": {"content": "x^2"}}), {}, "$$x^2$$", {}),
    (build_widget_marker("forecast", "turn0forecast0"), {}, "[widget: forecast]", {"widget": 1}),
    (
        ':::writing{variant="email" subject="List"}\nHello\n:::\nOK?',
        {},
        f"{format_document('Hello')}\nOK?",
        {},
    ),
    ("[Get it](sandbox:/mnt/data/a.csv)", {}, "[Get it](sandbox:/mnt/data/a.csv)", {"file": 1}),
]


@pytest.mark.parametrize(("text", "metadata", "expected", "expected_omissions"), MARKER_CASES)
def test_chatgpt_marker_is_converted_or_counted_as_omitted(
    chat, text, metadata, expected, expected_omissions
):
    result = import_content(chat, build_chatgpt_export(PROMPT, build_message("assistant", text, **metadata)))
    assert (get_last_message(chat).content, result.left_out) == (expected, expected_omissions)


def test_citation_resolves_from_search_results_and_prompt_brackets_are_preserved(chat):
    search_message = build_message("tool", "", search_result_groups=SEARCH_RESULT_GROUPS)
    import_content(
        chat,
        build_chatgpt_export(
            build_message("user", "What is 【1†x】?", targeted_reply="a\nb"),
            search_message,
            build_message("assistant", CITATION_MARKER),
        ),
    )
    assert get_texts(chat.history().snapshot()) == ["> a\n> b\n\nWhat is 【1†x】?", f"({LINK})"]


def test_the_expansion_of_citation_markers_is_limited(chat):
    reply = build_message(
        "assistant",
        CITATION_MARKER * 100,
        **build_reference_metadata(CITATION_MARKER, url="https://x.test/" + "x" * 100_000),
    )
    with pytest.raises(ChatError, match="citations of one reply"):
        import_content(chat, build_chatgpt_export(PROMPT, reply))


def test_deep_research_report_is_imported_with_citations(chat):
    report = build_message(
        "assistant", f"Found.{CITATION_MARKER}", **build_reference_metadata(CITATION_MARKER, items=[WEB_PAGE])
    )
    import_content(
        chat,
        build_chatgpt_export(
            PROMPT,
            build_message("tool", "", chatgpt_sdk={"widget_state": json.dumps({"report_message": report})}),
        ),
    )
    assert get_last_message(chat).content == f"Found. ({LINK})"


def test_voice_images_files_and_unknown_parts_are_counted(cli):
    voice_prompt = build_message(
        "user",
        {"content_type": "audio_transcription", "text": "Hello?"},
        {"content_type": "real_time_user_audio_video_asset_pointer", "frames_asset_pointers": [{}]},
        {"content_type": "image_asset_pointer", "asset_pointer": "sediment://f1"},
        attachments=[{"id": "f1", "name": "a.png"}, {"id": "f2", "name": "b.pdf"}],
    )
    chart = build_message("tool", "", aggregate_result={"messages": [{"message_type": "image"}]})
    reply = build_message(
        "assistant", "Yes.", {"content_type": "audio_asset_pointer"}, {"content_type": "scent"}
    )
    Path("in.json").write_text(
        json.dumps(
            build_chatgpt_export(
                voice_prompt, chart, reply, PROMPT, build_message("assistant", "Hm", content_type="thoughts")
            )
        )
    )
    expected_omissions = {"audio": 2, "video": 1, "image": 2, "file": 1, "unknown": 1, "reasoning": 1}
    assert cli("import", "in.json", "--json")["left_out"] == expected_omissions
    assert [message["content"] for message in cli("show", "--json")["messages"]][:2] == [
        "Hello?\n[image: sediment://f1]\n[file: a.png]\n[file: b.pdf]",
        "Yes.",
    ]
    second_import = cli("import", "in.json")
    assert (
        "Omitted: 2 images, 2 audio clips, 1 video, 1 file, 1 passage of"
        in second_import.out + second_import.err
    )


def test_imported_canvas_is_searchable_and_exported(chat, cli):
    import_content(chat, build_chatgpt_export(PROMPT, *build_canvas_creation("Crème fraîche"), REPLY))
    assert get_last_message(chat).content == f"{format_document('Crème fraîche')}\n\nDone."
    assert "Crème" not in get_last_message(chat).reasoning
    assert chat.search("fraîche")
    assert "Crème fraîche" in cli("export", "--format", "openai").out


def test_canvas_updates_follow_each_branch_and_each_document(chat):
    export = build_chatgpt_export(
        *(
            PROMPT,
            *build_canvas_creation("egg, egg"),
            *build_canvas_creation("x = 1", "d2", "a.py", "code/python"),
            REPLY,
        ),
        *(PROMPT, *build_canvas_update((r"e(g+)", r"fi\1", True), textdoc_id="d1"), REPLY),
        *(
            PROMPT,
            *build_canvas_update(("egg", "ham"), textdoc_id="d1"),
            *build_canvas_update(("(?<=, )egg", r"C:\dir")),
            REPLY,
        ),
        *(PROMPT, *build_canvas_update((".*", r'x = "\n"'), textdoc_id="d2")),
        parents={10: 5, 16: 5},
    )
    assert import_content(chat, export).left_out == {}
    assert sorted(branch[-1] for branch in list_branch_texts(chat.history())) == [
        format_document("figg, figg") + "\n\nDone.",
        format_document(r"ham, C:\dir") + "\n\nDone.",
        format_document(r'x = "\n"', "a.py", "python"),
    ]


@pytest.mark.parametrize("pattern", ["(a+)+$", "(", "absent", ""])
def test_a_slow_invalid_unmatched_or_oversized_replacement_is_counted(chat, monkeypatch, pattern):
    monkeypatch.setattr(chatgpt_canvas, "UPDATE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(artifacts, "MAX_EDITED_CHARACTERS", 150)
    result = import_content(
        chat,
        build_chatgpt_export(
            PROMPT,
            *build_canvas_creation("a" * 80 + "!"),
            REPLY,
            PROMPT,
            *build_canvas_update((pattern, "new", True)),
        ),
    )
    assert result.left_out == {"edit": 1}
    assert get_last_message(chat).content == format_document("new", kind="edit that could not be applied")


def test_a_failed_canvas_call_changes_nothing(chat):
    call, _ = build_canvas_update((".*", "lost"))
    failure = build_message("tool", "Failed.", content_type="system_error")
    import_content(
        chat,
        build_chatgpt_export(
            PROMPT,
            *build_canvas_creation("egg"),
            REPLY,
            PROMPT,
            call,
            failure,
            *build_canvas_update(("egg", "ham")),
        ),
    )
    assert get_last_message(chat).content == format_document("ham")


@pytest.mark.parametrize(
    "canvas_metadata", [{"has_user_edit": True}, {"textdoc_id": "d1", "version": 4}], ids=["flag", "version"]
)
def test_user_created_canvas_is_imported_and_user_edits_are_counted(chat, canvas_metadata):
    user_document = {
        "user_created_temp_textdoc_id": "t",
        "title": "List",
        "type": "document",
        "content": "egg",
    }
    export = build_chatgpt_export(
        build_message("user", "Draft", canvas={"user_created_textdocs": [user_document]}),
        build_message(
            "system", "", canvas={"user_created_temp_textdoc_id": "t", "textdoc_id": "d1", "version": 1}
        ),
        *(REPLY, PROMPT, build_message("system", "", canvas=canvas_metadata)),
        *build_canvas_update(("egg", "ham"), textdoc_id="d1", from_version=4, version=5),
    )
    assert import_content(chat, export).left_out == {"user_edit": 1}
    assert get_texts(chat.history().snapshot())[::3] == [
        f"Draft\n\n{format_document('egg')}",
        format_document("ham", kind="document, with some edits missing"),
    ]


@given(st.text("`~ \na", max_size=40), st.text("`~ \na", max_size=8))
def test_artifact_content_cannot_close_the_code_fence(text, name):
    tokens = MarkdownIt().parse(f"{artifacts.Artifact(name, name, text)}\n\nafter")
    assert [token.content for token in tokens if token.type == "fence"] == [f"{text}\n"]
    assert tokens[-2].content == "after"


def test_claude_artifact_edits_follow_each_branch(chat):
    rewrite = build_tool_use("artifacts", id="a", command="rewrite", content="rye")
    export = build_claude_export(
        *(
            "Go",
            [build_artifact_creation("egg, jam")],
            "Edit",
            [build_artifact_update("egg", "ham"), build_artifact_update("jam", "")],
        ),
        *(
            "Edit",
            [build_artifact_update("jam", "fig")],
            "Again",
            [rewrite],
            "More",
            [build_artifact_update("absent", "oat")],
        ),
        parents={4: 1},
    )
    assert import_content(chat, export).left_out == {"edit": 1}
    assert sorted(branch[3::2] for branch in list_branch_texts(chat.history())) == [
        [
            format_document("egg, fig"),
            format_document("rye"),
            format_document("oat", kind="edit that could not be applied"),
        ],
        [format_document("ham, ")],
    ]


def test_claude_file_tool_calls_are_applied_and_omissions_are_counted(chat):
    outputs = [{"type": "local_resource", "file_path": f"/out/{name}"} for name in ("a.py", "b.xlsx")]
    second_reply = [
        build_tool_use("str_replace", path="/w/a.py", old_str="1", new_str="wrong"),
        {"type": "tool_result", "is_error": True, "content": []},
        build_tool_use("str_replace", path="/w/a.py", old_str="1", new_str="2"),
        build_tool_use("Files:edit_file", path="/w/a.py", edits=[{"oldText": "x", "newText": "y"}]),
        build_tool_use(
            "str_replace_editor", path="/w/a.py", command="insert", insert_line=0, new_str="# top\n"
        ),
        build_tool_use("str_replace_editor", path="/w/a.py", command="view"),
        {"type": "tool_result", "name": "present_files", "content": outputs},
        build_tool_use("places_map_display_v0", places=[]),
        {"type": "hologram"},
    ]
    prompt = {
        "text": "Go",
        "files": [{"file_name": "p.png"}],
        "content": [{"type": "document", "title": "q.pdf"}],
    }
    result = import_content(
        chat,
        build_claude_export(
            prompt, [build_tool_use("create_file", path="/w/a.py", file_text="x = 1")], "Edit", second_reply
        ),
    )
    assert get_texts(chat.history().snapshot()) == [
        "Go\n[file: p.png]\n[file: q.pdf]",
        format_document("x = 1", "/w/a.py", "py"),
        "Edit",
        format_document("# top\ny = 2", "/w/a.py", "py") + "\n\n[file: b.xlsx]",
    ]
    assert result.left_out == {"image": 1, "file": 2, "widget": 1, "unknown": 1}


def test_claude_citations_and_legacy_tags_are_converted(chat):
    cited_block = {
        "type": "text",
        "text": "Gulls fly. So.",
        "citations": [{"end_index": 10, "details": WEB_PAGE}],
    }
    tagged_text = (
        "A <antArtifact> tag.<antThinking>Plan</antThinking>\n"
        '<antArtifact identifier="a" type="text/markdown" title="List">\negg\n</antArtifact>\nEnd'
    )
    report = build_artifact_creation(
        "Long", md_citations=[WEB_PAGE | {"sources": [WEB_PAGE, OTHER_WEB_PAGE]}]
    )
    import_content(
        chat,
        build_claude_export(
            "Go", [cited_block, report], "Go", tagged_text, "Edit", [build_artifact_update("egg", "ham")]
        ),
    )
    messages = chat.history().snapshot().messages
    assert get_texts(messages)[1::2] == [
        f"Gulls fly. ([gulls.test]({WEB_PAGE['url']})) So.\n\n{format_document('Long')}"
        f"\n\nSources:\n\n- {LINK}\n- {OTHER_LINK}",
        f"A <antArtifact> tag.\n\n{format_document('egg')}\n\nEnd",
        format_document("ham"),
    ]
    assert messages[3].reasoning == "Plan"


def test_the_total_size_of_edited_artifacts_is_limited(chat, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_EDITED_CHARACTERS", 2500)
    result = import_content(
        chat,
        build_claude_export(
            "Go", [build_artifact_creation("x" * 1000)], *("Edit", [build_artifact_update("x", "y")]) * 5
        ),
    )
    assert result.left_out == {"edit": 3}


def build_function_call(arguments):
    return {"role": "assistant", "function_call": {"name": "tide", "arguments": arguments}}


def test_openai_function_calls_are_paired_with_their_results(chat):
    result = {"role": "function", "name": "tide", "content": "high"}
    prompt = {"role": "user", "content": "Tide?"}
    import_content(
        chat,
        [
            prompt,
            build_function_call('{"at": 9}') | {"content": None},
            result,
            build_function_call("{broken"),
            result,
            build_function_call(""),
        ],
    )
    _, first_call, first_result, invalid_call, second_result, pending_call = (
        chat.history().snapshot().messages
    )
    assert [(call.name, call.args) for call in (*first_call.tool_calls, *pending_call.tool_calls)] == [
        ("tide", {"at": 9}),
        ("tide", {}),
    ]
    assert (first_call.call_ids, invalid_call.call_ids) == (
        [first_result.tool_call_id],
        [second_result.tool_call_id],
    )
    assert invalid_call.fields["invalid_tool_calls"][0]["args"] == "{broken"
    assert chat.thread(chat.history().id).send("more").reply


EXPORTS_WITH_OPTIONAL_FIELDS = [
    build_chatgpt_export(
        PROMPT, *(build_message("assistant", text, **metadata) for text, metadata, *_ in MARKER_CASES)
    ),
    build_chatgpt_export(
        PROMPT,
        *build_canvas_creation("egg"),
        REPLY,
        PROMPT,
        *build_canvas_update((".*", "ham"), textdoc_id="d1", version=2),
        REPLY,
    ),
    build_claude_export(
        "Go",
        [build_artifact_creation("egg", md_citations=[WEB_PAGE])],
        "Edit",
        [build_artifact_update("egg", "ham")],
    ),
]


@settings(max_examples=150)
@given(st.data())
def test_an_invalid_optional_field_does_not_skip_the_conversation(data):
    export = json.loads(json.dumps(data.draw(st.sampled_from(EXPORTS_WITH_OPTIONAL_FIELDS))))
    optional_paths = [path for path in iter_json_paths(export) if {"metadata", "input"} & set(path[:-1])]
    *path, key = data.draw(st.sampled_from(optional_paths))
    parent = export
    for parent_key in path:
        parent = parent[parent_key]
    parent[key] = data.draw(st.sampled_from([None, -1, 1e300, "", "\ud800", [], [[]], [{}], {"a": 1}, True]))
    with Chat(":memory:", model="echo") as chat:
        assert len(import_content(chat, export).threads) == 1
