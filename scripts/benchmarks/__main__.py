"""Run the benchmark parts that the arguments name, or all parts, each in a temporary directory."""

import contextlib
import importlib
import os
import platform
import subprocess
import sys
import tempfile

PARTS = [
    "storage",
    "commands",
    "tui",
    "streaming",
    "files",
    "trimming",
    "branching",
    "debugging",
    "postgres",
    "local",
]

if len(sys.argv) == 2:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["XDG_CONFIG_HOME"] = directory
        for name in [name for name in os.environ if name.startswith("CHATAGENT_")]:
            del os.environ[name]
        print(f"\n## {sys.argv[1]}", flush=True)
        importlib.import_module(f"benchmarks.{sys.argv[1]}").main()
else:
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
    for part in sys.argv[1:] or PARTS:  # one process per part, so that parts do not share a heap
        subprocess.run([sys.executable, "-m", "benchmarks", part], check=True)
