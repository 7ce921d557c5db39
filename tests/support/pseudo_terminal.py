"""Run chatagent as a subprocess with a pseudo-terminal as its controlling terminal."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time

from tests.support.paths import CHATAGENT


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class PseudoTerminal:
    def __init__(self, *arguments):
        self.output = b""
        self._master_fd, slave_fd = os.openpty()
        fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("HHHH", 30, 100, 0, 0))

        def set_up_child():
            for signal_number in (signal.SIGHUP, signal.SIGINT):  # a background job inherits them as ignored
                signal.signal(signal_number, signal.SIG_DFL)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
        self.process = subprocess.Popen(
            [*CHATAGENT, *arguments], **streams, start_new_session=True, preexec_fn=set_up_child
        )
        os.close(slave_fd)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.close()

    def type_text(self, text):
        os.write(self._master_fd, text.encode())

    def read_until(self, condition):
        """Read output until it contains `condition` (a string) or until `condition()` is true."""

        def poll_condition():
            self._read_available_output()
            return condition.encode() in self.output if isinstance(condition, str) else condition()

        wait_until(poll_condition)

    def wait_for_exit(self):
        self.read_until(lambda: self.process.poll() is not None)
        self._read_available_output()
        return self.process.returncode

    def close(self):
        """Close the master side, as a terminal emulator does when its window is closed."""
        if self._master_fd is not None:
            os.close(self._master_fd)
            self._master_fd = None

    def _read_available_output(self):
        try:
            while self._master_fd is not None and select.select([self._master_fd], [], [], 0)[0]:
                self.output += os.read(self._master_fd, 1 << 16)
        except OSError:  # the child process has exited
            pass
