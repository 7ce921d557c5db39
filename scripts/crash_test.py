"""SIGKILL a process at random times during send, edit and replay, and check for lost or duplicate messages.

Usage: .venv/bin/python scripts/crash_test.py [KILLS [SEED]]
"""

import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chatagent import Chat
from chatagent.config.settings import Config
from chatagent.events import Saved


def run_random_actions(db, seed, pipe):
    """Run random actions until killed, sending (checkpoint ID, text) to `pipe` for each saved checkpoint."""
    rng = random.Random(seed)
    with Chat(config=Config(db=db, model="echo")) as chat:
        thread = chat.thread("crash")
        for action_index in range(10_000):
            text, messages = f"text {seed}.{action_index}", thread.snapshot().messages
            prompt_ids = [message.id for message in messages[-6:] if message.role == "user"]
            action = rng.choice(["send", "send", "edit", "regenerate", "replay"]) if prompt_ids else "send"
            new_text = None if action == "replay" else text
            thread.listener = lambda event, new_text=new_text: (
                isinstance(event, Saved) and pipe.send((event.checkpoint, new_text))
            )
            if action == "send":
                thread.send(text)
            elif action == "replay":
                thread.replay()
            else:
                thread.edit(prompt_ids[-1], text, regenerate=action == "regenerate")


def verify_database(db, reports):
    """Assert that `db` has every checkpoint and text in `reports`. Return whether a turn was unfinished."""
    with Chat(config=Config(db=db, model="echo")) as chat:
        assert chat.store.db.fetch_value("PRAGMA integrity_check") == "ok"
        thread = chat.thread("crash")
        checkpoint_ids = [step.id for step in thread.log(all=True)]
        assert thread.head == checkpoint_ids[-1], "the head is not the last checkpoint written"
        assert {checkpoint_id for checkpoint_id, _ in reports} <= set(checkpoint_ids), (
            "a saved checkpoint is missing"
        )
        for checkpoint_id, text in reports:
            messages = thread.view.load_messages(checkpoint_id)
            assert (
                not text or not messages or sum(message.content == text for message in messages[-6:]) == 1
            ), f"{text!r} is missing or duplicated"
        is_unfinished = thread.snapshot().unfinished
        snapshot = thread.replay().after if is_unfinished else thread.snapshot()
        assert len(set(snapshot.messages.ids)) == len(snapshot.messages), "a message ID is duplicated"
        roles = [message.role for message in snapshot.messages]
        assert roles == ["user", "assistant"] * (len(roles) // 2)
        return is_unfinished


def run_crash_test(directory, kill_count, seed):
    """Start and kill a worker `kill_count` times, verifying its database each time. Return outcome counts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["chatagent.api.thread", "chatagent.storage.sqlite.saver"])
    rng, outcomes = random.Random(seed), Counter()
    for kill_index in range(kill_count):
        db = directory / f"{kill_index // 25}.db"
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=run_random_actions, args=(db, seed * 1000 + kill_index, writer))
        process.start()
        writer.close()
        reports = [reader.recv()]
        time.sleep(rng.uniform(0, 0.12))
        process.kill()
        process.join()
        try:
            while True:
                reports.append(reader.recv())
        except EOFError, OSError:
            outcomes["resumed an unfinished turn" if verify_database(db, reports) else "between turns"] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        kill_count, seed = [*map(int, sys.argv[1:]), *[200, 0][len(sys.argv) - 1 :]]
        outcomes = run_crash_test(Path(directory), kill_count, seed)
        print(f"{kill_count} kills, nothing lost or duplicated: {dict(outcomes)}")
