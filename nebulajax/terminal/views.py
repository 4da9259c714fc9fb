"""Where a reply goes: onto a screen as Markdown, or into a pipe as it is."""

import contextlib
import sys
from typing import Literal, Protocol

from rich.console import Console

from nebulajax.terminal.markdown import MarkdownStream
from nebulajax.text.printing import harmless, write_now

Part = Literal["reasoning", "content"]


class ChatView(Protocol):
    def begin(self) -> None:
        """A reply has been asked for."""

    def write(self, part: Part, text: str) -> None: ...

    def end(self) -> None: ...

    def note(self, text: str) -> None:
        """Something that is no part of a reply."""


class ScreenView:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._showing = contextlib.ExitStack()
        self._streams: dict[Part, MarkdownStream] = {}  # The part that is open, if one is.

    def begin(self) -> None:
        self._console.line()
        self._showing.enter_context(self._console.status("", refresh_per_second=4))

    def write(self, part: Part, text: str) -> None:
        if part not in self._streams:
            self.end()
            if part == "reasoning":
                self._console.print("Thinking", style="dim bold")
            stream = MarkdownStream(self._console, "dim italic" if part == "reasoning" else "none")
            self._streams[part] = self._showing.enter_context(stream)
        self._streams[part].write(text)

    def end(self) -> None:
        self._showing.close()
        self._streams.clear()

    def note(self, text: str) -> None:
        self._console.print(harmless(text), style="dim")


class PipeView:
    """Standard output gets the answer alone."""

    def __init__(self) -> None:
        self._part: Part | None = None

    def begin(self) -> None:
        pass

    def write(self, part: Part, text: str) -> None:
        if part != self._part:
            self.end()
            self._part = part
        write_now(text, sys.stdout if part == "content" else sys.stderr)

    def end(self) -> None:
        if self._part:
            self.write(self._part, "\n")
        self._part = None

    def note(self, text: str) -> None:
        write_now(f"{text}\n", sys.stderr)
