"""Opens a text file as people save them, and reads JSON from it without holding it all."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BLOCK = 1 << 16
MOST_ENTRY_CHARACTERS = 16 << 20


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Every line ends in LF. Bytes that do not decode become surrogates, for `is_garbled`."""
    with path.open("rb") as file:
        head = file.read(_BLOCK)
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"%PDF", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is no text file; unpack it, or save it as CSV or JSON Lines")
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not (marked or encoding) and b"\0" in head:  # UTF-16 has a zero beside each ASCII byte.
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return io.TextIOWrapper(path.open("rb"), marked or encoding or "utf-8", "surrogateescape")


def is_garbled(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    return False


class JsonReader:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while self._at < len(self._text) or self._read_more():
            if not (character := self._text[self._at]).isspace():
                return character
            self.line, self._at = self.line + (character == "\n"), self._at + 1
        return ""

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > MOST_ENTRY_CHARACTERS or not self._read_more():
                    raise ValueError(f"line {line} is not JSON ({error.msg})") from None
                continue
            # A number may go on in the next block.
            if end < len(self._text) or not self._read_more():
                self.line, self._at = self.line + self._text.count("\n", self._at, end), end
                return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """Those of the list that comes next, each with its line."""
        self.skip("[")
        while not self.skip("]"):
            self.peek()
            yield self.line, self.value()
            if not self.skip(",") and self.peek() != "]":
                raise ValueError(f"line {self.line} is not JSON (a comma or ] is missing)")

    def _read_more(self) -> bool:
        if more := self._file.read(max(_BLOCK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
