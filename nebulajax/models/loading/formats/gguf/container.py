"""Reads a GGUF file's header: its metadata, and where each tensor lies."""

import dataclasses
import os
import struct
from typing import IO, Any, NamedTuple

from nebulajax.errors import ConfigError

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT = 8
_LIST = 9


class Placed(NamedTuple):
    shape: tuple[int, ...]  # As NumPy has it, the reverse of the file's.
    type: int
    start: int


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Placed]
    file_bytes: int
    header_bytes: int
    alignment: int  # Of each tensor's start.


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        self.place = file.seek(0)

    def take(self, count: int) -> bytes:
        self.place += count
        if self.place > self.size:  # Before reading, since a damaged count may be vast.
            raise ConfigError("its header is cut short or damaged; download it again")
        return self._file.read(count)

    def numbers(self, form: str, count: int = 1) -> tuple[Any, ...]:
        content = self.take(count * struct.calcsize(form))
        return struct.unpack(f"<{count}{form}", content)

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _TEXT:
            return [self.text() for _ in range(count)]
        if kind == _LIST:
            return [self.values(self.numbers("I")[0], self.numbers("Q")[0]) for _ in range(count)]
        raise ConfigError(f"its header is damaged, with a value of type {kind}; download it again")


def read_container(file: IO[bytes]) -> Header:
    reader = _Reader(file)
    if reader.size < 4 or reader.take(4) != b"GGUF":
        raise ConfigError(
            "it is not a GGUF file; name one, or the folder that has config.json and the weights"
        )
    if (version := reader.numbers("I")[0]) not in (2, 3):
        found = "big-endian GGUF" if version >> 24 else f"version {version} of GGUF"
        raise ConfigError(f"{found} is not implemented; convert the model again")
    tensors, keys = reader.numbers("Q", 2)
    metadata = {reader.text(): reader.values(reader.numbers("I")[0], 1)[0] for _ in range(keys)}
    entries = {}
    for _ in range(tensors):
        name = reader.text()
        shape = reader.numbers("Q", *reader.numbers("I"))
        entries[name] = Placed(shape[::-1], *reader.numbers("I"), *reader.numbers("Q"))
    if len(entries) != tensors:
        raise ConfigError("its header names a tensor twice; download it again")
    alignment = metadata.get("general.alignment") or 32
    first = reader.place + -reader.place % alignment
    entries = {name: each._replace(start=first + each.start) for name, each in entries.items()}
    return Header(metadata, entries, reader.size, reader.place, alignment)
