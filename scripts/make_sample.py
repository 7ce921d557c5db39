"""Generate data/sample.json by running the conversation through the API, with scripted model replies."""

import tempfile
from pathlib import Path
from unittest.mock import patch

from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from chatagent import Chat
from chatagent.config.settings import Config

PLAN = "# Kyoto, 3 to 6 April\n\n- East side\n- Arashiyama\n- Nara\n"
WRITE_TOOL_CALL = {"name": "write_file", "args": {"path": "plan.md", "content": PLAN}, "id": "call-1"}
REPLIES = {
    "sample:brief": [
        "Early April is blossom season, so book a room soon. How long are you staying?",
        "Three days is enough for the east side, Arashiyama, and a day in Nara.",
        "With **¥60,000**, stay in a hostel and go by bus:\n\n"
        "- Beds: ¥20,000\n- Food: ¥24,000\n- The rest: ¥16,000",
        "With **¥90,000** you can afford one night in a ryokan:\n\n"
        "| What | Yen |\n|---|--:|\n| Ryokan, 1 night | 28,000 |\n| Guesthouse, 3 nights | 24,000 |\n"
        "| Food and travel | 38,000 |",
        "Some. Many temples and small restaurants take no cards.",
        "Take the Haruka express. It needs about 80 minutes.",
        AIMessage("", tool_calls=[WRITE_TOOL_CALL]),
        "It is in `plan.md`.",
        "```python\nbudget, days = 90_000, 4\nprint(f'¥{budget / days:,.0f} a day')\n```\n\n"
        "That prints `¥22,500 a day`.",
    ],
    "sample:chatty": ["Take the Haruka express, or the bus, which is slower but stops near more hotels."],
}


class FakeChatModel(GenericFakeChatModel):
    disable_streaming: bool = True

    def bind_tools(self, tools, **options):
        return self


def create_scripted_model(spec):
    return FakeChatModel(messages=iter(REPLIES[spec]))


with (
    tempfile.TemporaryDirectory() as directory,
    patch("chatagent.models.providers.factory.create_langchain_model", create_scripted_model),
):
    config = Config(db=Path(directory, "sample.db"), model="sample:brief", workspace=Path(directory))
    with Chat(config=config) as chat:
        thread = chat.thread("Kyoto in April")
        thread.send("I land in Osaka on the 3rd of April, and go on to Kyoto.", window=6)
        thread.send("Three days.")
        thread.edit(3, "Four days.")
        thread.send("My budget is ¥60,000.")
        thread.name_branch("thrifty")
        thread.edit(5, "My budget is ¥90,000.", regenerate=True)
        side_checkpoint_id = thread.send("Do I need cash?").after.checkpoint
        thread.undo()
        thread.compare("How do I get there from the airport?", models=list(REPLIES))
        thread.send("Save the plan.")
        thread.approve()
        thread.pick("last", side_checkpoint_id)
        thread.send("Work out my daily budget in Python.")
        chat.export(Path(__file__).parent.parent / "data" / "sample.json", "json", overwrite=True)
