"""Run the TUI as a subprocess on a 140x40 pseudo-terminal, and time its output."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time

import psutil

from benchmarks import CHATAGENT


class Terminal:
    def __init__(self, db, model="echo"):
        self._master_fd, slave_fd = os.openpty()
        self._set_size(140, 40)
        self.start_time = time.monotonic()
        environment = os.environ | {
            "TERM": "xterm-256color",
            "COLORTERM": "truecolor",
            "CHATAGENT_MODEL": model,
        }
        self._process = subprocess.Popen(
            [CHATAGENT, "--db", db], stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env=environment
        )
        os.close(slave_fd)
        self.process = psutil.Process(self._process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()
        os.close(self._master_fd)

    def get_cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def wait_for_text(self, text, timeout=120):
        """Read the output until `text` appears, and return the monotonic time at that point."""
        output = b""
        while text.encode() not in output:
            if not select.select([self._master_fd], [], [], timeout)[0]:
                raise TimeoutError(text)
            output = output[-200:] + os.read(self._master_fd, 1 << 16)
        return time.monotonic()

    def wait_until_idle(self, idle_seconds=0.15):
        """Read until output stops for `idle_seconds`, and return the monotonic time of the last output."""
        last_output_time = time.monotonic()
        while select.select([self._master_fd], [], [], idle_seconds)[0]:
            os.read(self._master_fd, 1 << 16)
            last_output_time = time.monotonic()
        return last_output_time

    def read_until(self, deadline):
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if select.select([self._master_fd], [], [], remaining_seconds)[0]:
                os.read(self._master_fd, 1 << 16)

    def wait_for_warm_up(self):
        """Wait until the process stops using CPU, which means that background loading has finished."""
        previous_cpu_seconds = -1
        while self.get_cpu_seconds() - previous_cpu_seconds > 0.02:
            previous_cpu_seconds = self.get_cpu_seconds()
            self.wait_until_idle(0.4)

    def type_keys(self, keys):
        start = time.monotonic()
        os.write(self._master_fd, keys.encode())
        return start

    def time_key_response(self, keys):
        """Return the milliseconds from typing `keys` to the end of the resulting output."""
        start = self.type_keys(keys)
        return (self.wait_until_idle() - start) * 1000

    def time_resize(self, columns, rows):
        self._set_size(columns, rows)
        start = time.monotonic()
        self._process.send_signal(signal.SIGWINCH)
        return (self.wait_until_idle(0.3) - start) * 1000

    def _set_size(self, columns, rows):
        fcntl.ioctl(self._master_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
