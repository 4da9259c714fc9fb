"""A chat's reply as a list of items, which is how the other APIs have it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from nebulajax.engine.fields import Json
from nebulajax.errors import RequestError
from nebulajax.server.replies import ChatReply

Events = Iterator[Json]


@dataclasses.dataclass
class Item:
    kind: Literal["reasoning", "content", "call"]
    number: int
    name: str = ""
    call_id: str = ""
    text: str = ""  # A call's arguments.


def refuse(fields: Json, **neutral: tuple[Any, ...]) -> None:
    """Takes out the fields that we lack, unless they ask for something."""
    for name, values in (
        neutral | {"n": (1,), "logprobs": (False,), "prompt_logprobs": ()}
    ).items():
        if name in fields and fields.pop(name) not in values:
            raise RequestError(f"{name} is not implemented for this route; leave it out.", name)


def call_of(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ItemReply(ChatReply):
    """Each API gives the events for each step, and the whole reply."""

    def __init__(self, *arguments: Any, tools: list[Json], given: Json) -> None:
        """`given` is the request as it came."""
        super().__init__(*arguments, tools=tools)
        self._given = given
        self._items = list[Item]()
        self._ending = Json()
        self._sent = 0

    def events(self, chunk: Json) -> bytes:
        (choice,) = chunk["choices"]
        return self._encode(self._take(choice, choice["delta"]))

    def last_events(self, error: Json | None) -> bytes:
        return self._encode(self._end(error))

    def whole(self) -> Iterator[bytes]:
        choice = self._whole_choice(self._pieces.pop(0))
        list(self._take(choice, choice["message"]))
        yield msgspec.json.encode(self._reply())

    def _take(self, choice: Json, said: Json) -> Events:
        if "role" in said:
            yield from self._begin()
        pieces: list[Any] = [
            (kind, said[kind], {}) for kind in ("reasoning", "content") if said.get(kind)
        ]
        pieces += [("call", e["function"]["arguments"], e) for e in said.get("tool_calls", ())]
        # The open call's end is first.
        pieces.sort(key=lambda each: not each[2] or "id" in each[2])
        for kind, text, call in pieces:
            if "id" in call or not self._items or self._items[-1].kind != kind:
                yield from self._close(self._items[-1]) if self._items else ()
                name = call["function"]["name"] if call else ""
                self._items.append(Item(kind, len(self._items), name, call.get("id", "")))
                yield from self._open(self._items[-1])
            self._items[-1].text += text
            yield from self._grow(self._items[-1], text) if text else ()
        if choice["finish_reason"]:
            self._ending = choice
            yield from self._close(self._items[-1]) if self._items else ()

    def _encode(self, events: Events) -> bytes:
        return b"".join(
            b"event: %s\ndata: %s\n\n" % (each["type"].encode(), msgspec.json.encode(each))
            for each in events
        )

    def _begin(self) -> Events:
        raise NotImplementedError

    def _open(self, item: Item) -> Events:
        raise NotImplementedError

    def _grow(self, item: Item, text: str) -> Events:
        raise NotImplementedError

    def _close(self, item: Item) -> Events:
        raise NotImplementedError

    def _end(self, error: Json | None) -> Events:
        raise NotImplementedError

    def _reply(self) -> Json:
        raise NotImplementedError
