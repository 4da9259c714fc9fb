"""Keeps a model's text from commanding the terminal that shows it."""

import re
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With each control character but a tab or a line's end spelled out."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def write_now(text: str, file: TextIO) -> None:
    """A pipe or a file gets the text as it is."""
    file.write(harmless(text) if file.isatty() else text)
    file.flush()
