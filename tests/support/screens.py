"""A command in a terminal, and what a person would see on its screen."""

import os
import sys
import time
from pathlib import Path

import pexpect
import pyte

COMMAND = str(Path(sys.executable).with_name("nebulajax"))


def lines_of(screen):
    """Those that have scrolled away too."""
    scrolled = ["".join(row[at].data for at in range(screen.columns)) for row in screen.history.top]
    return [line.rstrip() for line in [*scrolled, *screen.display]]


class Terminal:
    def __init__(self, *arguments, columns=80, rows=24, **environment):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        environment = os.environ | {"TERM": "xterm-256color"} | environment
        self.process = pexpect.spawn(
            COMMAND, list(arguments), dimensions=(rows, columns), env=environment
        )
        self.screen.write_process_input = self.process.send  # Answers where the cursor is.

    @property
    def text(self):
        return "\n".join(lines_of(self.screen)).rstrip()

    def read(self):
        """Takes in what has been written, if anything has."""
        try:
            self._stream.feed(self.process.read_nonblocking(1 << 16, 0.02))
        except (pexpect.TIMEOUT, pexpect.EOF):
            time.sleep(0.01)

    def wait_for(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition(self.text):
            assert time.monotonic() < deadline, self.text
            self.read()

    def type(self, keys):
        """Once it is asked for."""
        self.wait_for(lambda text: text.endswith(">>>"))
        before = self.text
        self.process.send(keys)
        self.wait_for(lambda text: text != before)
