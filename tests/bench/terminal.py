"""Runs an interface in a real 160×45 terminal, and reads its CPU time and memory. Linux only."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

TRIVIAL_APP = """
from textual.app import App
from textual.widgets import Static
type("Trivial", (App,), {"compose": lambda self: [Static("painted")]})().run()
"""


class Terminal:
    def __init__(self, command):
        self._screen, inner = os.openpty()
        fcntl.ioctl(inner, termios.TIOCSWINSZ, struct.pack("4H", 45, 160, 0, 0))
        env = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": "160", "LINES": "45"}
        self.child = subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner, env=env)
        os.close(inner)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.wait()
        os.close(self._screen)

    @property
    def cpu(self):
        return time.clock_gettime(~self.child.pid << 3 | 2)  # The kernel's id for a process's CPU clock.

    @property
    def peak_mb(self):
        return int(Path(f"/proc/{self.child.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024

    def until(self, text):
        """The CPU seconds since its start when the text shows."""
        shown = b""
        while text.encode() not in shown:
            assert select.select([self._screen], [], [], 60)[0], shown[-2000:]
            shown += os.read(self._screen, 1 << 20)
        return self.cpu

    def press(self, keys, quiet_s=0.25):
        """The CPU seconds from the keys to the last output that they cause."""
        start = last = self.cpu
        os.write(self._screen, keys.encode())
        while select.select([self._screen], [], [], quiet_s)[0]:
            os.read(self._screen, 1 << 20)
            last = self.cpu
        return last - start
