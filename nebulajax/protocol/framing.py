"""Messages as length-prefixed MessagePack, for a stream socket."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

MessageT = TypeVar("MessageT")

LENGTH = struct.Struct("<I")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class Unframer(Generic[MessageT]):
    """Turns bytes, cut anywhere, back into messages of the union `kinds`."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> list[MessageT]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[LENGTH.size : end]))
            del self._buffer[:end]
        return messages
