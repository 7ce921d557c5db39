"""Helpers that run server processes on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_server(command, port, **options):
    """Start `command` and yield its process once it listens on `port`. Kill its process group on exit."""
    default_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(command, **default_options, **options) as process:
        try:
            while True:
                assert process.poll() is None, f"{command[0]} exited before listening on port {port}"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def skip_missing_dependency(reason):
    """Skip the test with `reason`, or fail it if the CI environment variable is set."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def run_postgres(fsync=False):
    """Run a temporary PostgreSQL server on loopback, and yield an object with `url`, `start` and `stop`.

    The binaries come from Debian's installation directory or PATH. Roles other than `test` require a
    password.
    """
    search_directories = [
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
        os.environ["PATH"],
    ]
    initdb = shutil.which("initdb", path=os.pathsep.join(search_directories))
    if initdb is None:
        skip_missing_dependency("PostgreSQL's server is not installed")
    user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # cannot run as root
    port = find_free_port()
    with tempfile.TemporaryDirectory() as data_directory:
        if user:
            shutil.chown(data_directory, user)

        def run_program(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", data_directory, *arguments]
            subprocess.run(command, check=True, user=user, cwd=data_directory, stdout=subprocess.DEVNULL)

        run_program("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync")
        Path(data_directory, "pg_hba.conf").write_text(
            "host all test 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"
        )
        options = f"-h 127.0.0.1 -p {port} -k '' {'' if fsync else '-F'}"
        start = partial(run_program, "pg_ctl", "-w", "-l", "log", "-o", options, "start")
        stop = partial(run_program, "pg_ctl", "-m", "immediate", "stop")
        start()
        try:
            yield SimpleNamespace(url=f"postgresql://test@127.0.0.1:{port}", start=start, stop=stop)
        finally:
            stop()
