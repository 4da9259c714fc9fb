"""Shows Markdown while it is written. A finished block is printed once, and the last is redrawn."""

from typing import Self

import rich.markdown
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import SegmentLines

from nebulajax.text.printing import harmless

# With these rules on, `List<int>` and a line such as `[1]: note` would vanish.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "image"])
_DRAWS_A_SECOND = 8  # Drawing takes the cores from the model.


class _Markdown(rich.markdown.Markdown):
    def __init__(self, text: str, style: str) -> None:
        super().__init__("", style=style, hyperlinks=False, code_theme="ansi_dark")
        self.parsed = _PARSER.parse(harmless(text))
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # A poem keeps its lines.
                    child.type = "hardbreak"


class MarkdownStream:
    """A context manager, which prints what is left as it closes."""

    def __init__(self, console: Console, style: str = "none") -> None:
        self._console = console
        self._style = style
        self._open_text = ""
        self._live = Live(self, console=console, transient=True, refresh_per_second=_DRAWS_A_SECOND)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._print(len(self._open_text))
        self._live.stop()

    def write(self, text: str) -> None:
        self._open_text += text
        if "\n" in text:
            self._print(_start_of_last_block(self._open_text))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """As much of the open block's end as the screen holds, since no more can be redrawn."""
        lines = console.render_lines(_Markdown(self._open_text, self._style), options, pad=False)
        yield SegmentLines(lines[-max(console.height - 2, 1) :], new_lines=True)

    def _print(self, end: int) -> None:
        finished = self._open_text[:end]
        self._open_text = self._open_text[end:]
        if finished.strip():
            lines = self._console.render_lines(_Markdown(finished, self._style), pad=False)
            while lines and not any(segment.text.strip() for segment in lines[0]):
                del lines[0]  # Some blocks begin with a blank line of their own.
            self._console.print(SegmentLines([*lines, []], new_lines=True))


def _start_of_last_block(text: str) -> int:
    """By whole lines alone: an unfinished `1` may yet go on with a list."""
    lines = text.split("\n")[:-1]
    tokens = _PARSER.parse(harmless("".join(f"{line}\n" for line in lines)))
    last = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return sum(len(line) + 1 for line in lines[:last])
