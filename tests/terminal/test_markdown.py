"""What a screen shows of a streamed reply, as a terminal emulator reads it."""

import io
import random

import pyte
import pytest
from rich.console import Console

from nebulajax.terminal.markdown import MarkdownStream
from tests.support.screens import lines_of

CODE = [f"line_{number} = {number}" for number in range(30)]
REPLY = "\n".join(
    [
        "# Title\n\nSome **bold** words,\nand a second line.\n",
        "1. one\n\n2. two\n   - inner\n\n3. three\n",
        *("```python", *CODE[:15], "", *CODE[15:], "```"),
        "| a | b |\n|---|---|\n| 猫 | 2 |\n",
        "The end.",
    ]
)


def shown(pieces):
    written = io.StringIO()
    console = Console(file=written, force_terminal=True, width=50, height=12, _environ={})
    with MarkdownStream(console) as stream:
        for piece in pieces:
            stream.write(piece)
            console.print(end="")  # Redraws the open block.
    screen = pyte.HistoryScreen(50, 12, history=1000)
    pyte.Stream(screen).feed(written.getvalue().replace("\n", "\r\n"))
    return [line for line in lines_of(screen) if line], written.getvalue()


@pytest.mark.parametrize("seed", range(3))
def test_any_pieces_leave_the_same_lines_though_a_block_is_taller_than_the_screen(seed):
    cuts = sorted(random.Random(seed).sample(range(1, len(REPLY)), 70))
    lines, _ = shown([REPLY[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    assert lines == shown([REPLY])[0]
    assert [line.strip() for line in lines if "line_" in line] == CODE
    first = lines.index("Some bold words,")  # Some versions of rich draw a box around a title.
    assert "Title" in "".join(lines[:first])
    assert lines[first + 1] == "and a second line."
    assert " 3 three" in lines


def test_no_text_is_lost_to_markup_and_none_commands_the_terminal():
    text = "List<int> <b>x</b> [red]y[/red] \x1b]0;title\x07\n\n[1]: note\n\n<div>\n\n&#27;[2J"
    lines, written = shown([text])
    assert "".join(lines).startswith("List<int> <b>x</b> [red]y[/red] \\x1b]0;title\\x07")
    assert "[1]: note" in lines and "<div>" in lines
    assert "\x1b]" not in written and "\x1b[2J" not in written
