"""locomo.py FILE...: measure the fraction of each question's evidence that the request contains.

Each file holds one conversation of LoCoMo (Maharana and others, 2024), which is not part of this project:
{"turns": [{"id", "speaker", "text"}], "questions": [{"question", "evidence": [ID]}]}.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from chatagent import Chat
from chatagent.records import NOTES_END
from tests.support.provider_server import ProviderServer

MODES = {"window only": {}, "--recall": {"recall": True}, "--memory": {"memory": True}}


def measure_evidence_recall(conversation, options, provider):
    """Yield (fraction of the evidence sent, retrieved characters added) for each question with evidence."""
    user_speaker = conversation["turns"][0]["speaker"]
    texts = {turn["id"]: f"{turn['speaker']}: {turn['text']}" for turn in conversation["turns"]}
    roles = ["user" if turn["speaker"] == user_speaker else "assistant" for turn in conversation["turns"]]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts.values(), strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory, "chat.jsonl")).write_text(json.dumps({"messages": messages}))
        with Chat(Path(directory, "chat.db"), model="openai:mock", window=40, **options) as chat:
            thread = chat.thread(chat.import_from(source).threads[0])
            last_checkpoint_id = thread.head
            for question in conversation["questions"]:
                if evidence := [texts[turn_id] for turn_id in question["evidence"] if turn_id in texts]:
                    provider.script = [["Noted."]]
                    thread.send(question["question"], at=last_checkpoint_id)
                    sent_texts = provider.get_sent_texts()
                    added_character_count = len("".join(sent_texts[-1].rpartition(NOTES_END)[:2]))
                    yield (
                        statistics.mean(text in "".join(sent_texts) for text in evidence),
                        added_character_count,
                    )


def main():
    with ProviderServer() as provider:
        os.environ.update(provider.environment)
        for name, options in MODES.items():
            results_by_file = [
                list(measure_evidence_recall(json.loads(Path(path).read_text()), options, provider))
                for path in sys.argv[1:]
            ]
            recalls, added_character_counts = zip(
                *(result for results in results_by_file for result in results), strict=True
            )
            recall_by_file = ", ".join(
                f"{statistics.mean(recall for recall, _ in results):.1%}" for results in results_by_file
            )
            print(
                f"{name:<12} {statistics.mean(recalls):.1%} of {len(recalls)} questions ({recall_by_file}); "
                f"added characters: mean {statistics.mean(added_character_counts):,.0f}, "
                f"max {max(added_character_counts):,}"
            )


if __name__ == "__main__":
    main()
