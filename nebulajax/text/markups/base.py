"""What most markups share: reasoning between two tags, and then text with calls in JSON."""

import json
import re
import secrets
from typing import Any, Protocol

from nebulajax.text.scanner import Emit, Scanner, Waiting
from nebulajax.text.tool_calls import read_calls

PYTHONS = {"True": "true", "False": "false", "None": "null"}

_MOST_FAILURES = 16  # Each may have read to the end, and is read again.
_USUAL_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class Listener(Protocol):
    """Is told what a reply holds, as it is read."""

    wants_calls: bool
    streams_calls: bool

    def reasoning(self, text: str) -> None: ...

    def content(self, text: str) -> None: ...

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """More JSON for the latest call."""

    def schema_of(self, name: str) -> dict[str, Any]:
        """Of a tool's arguments."""

    def settle(self, *, is_complete: bool) -> bool:
        """At the end of some calls. False if they do not count, and are to stay as text."""


class Markup:
    SIGN = ""  # What its chat templates contain.
    THINK, END_THINK = "<think>", "</think>"
    OPENERS: tuple[str, ...] = ()  # Of a call, or of a list of them.
    CLOSER = ""
    OTHER_TAGS: tuple[
        str, ...
    ] = ()  # Any more that may be special tokens, and must not be skipped.
    HEADER_END = ""  # If an answer has a header.
    ALWAYS_THINKS = False
    TOOLS_IN_SYSTEM = False  # Whether the template looks for them in the system message.

    # How a grammar makes the model write. The arguments are then always JSON.
    CALL_FORM = ('{"name": "', '", "arguments": ', "}")  # Around a call's name and arguments.
    CALLS_FORM: tuple[str, str | None, str] = ("", None, "")  # Before, between and after calls.
    AFTER_THINK = BEFORE_ANSWER = ""

    @property
    def tags(self) -> tuple[str, ...]:
        return (self.THINK, self.END_THINK, *self.OPENERS, self.CLOSER, *self.OTHER_TAGS)

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write_calls(self, calls: list[dict[str, Any]]) -> str:
        """For a template that has no place for a conversation's earlier ones."""
        (before, between, after), (opening, middle, closing) = self.CALLS_FORM, self.CALL_FORM
        written = [
            opening
            + each["name"]
            + middle
            + json.dumps(each["arguments"], ensure_ascii=False)
            + closing
            for each in calls
        ]
        return before + ("\n" if between is None else between).join(written) + after

    def read(self, text: Scanner, out: Listener, *, is_thinking: bool) -> Waiting[None]:
        if is_thinking or (yield from text.take(self.THINK)):
            yield from text.skip_space()
            start = text.at
            is_closed = yield from text.until((self.END_THINK,), out.reasoning, trims=True)
            if out.wants_calls and not is_closed:
                text.at = self._last_calls(text.text, start)
            yield from text.skip_space()
        yield from self.read_answer(text, out)

    def _last_calls(self, text: str, start: int) -> int:
        """Where those begin that the text ends with. Models forget to close their reasoning."""
        end = len(text)
        for _ in range(_MOST_FAILURES * bool(self.CLOSER)):
            opening = max(text.rfind(each, start, end) for each in self.OPENERS)
            if opening < 0 or not text[opening:end].rstrip().endswith(self.CLOSER):
                break
            end = opening
        return end

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        for _ in range(_MOST_FAILURES * out.wants_calls):
            while True:
                start = text.at
                if not (opener := (yield from text.until(self.OPENERS, out.content, trims=True))):
                    return
                after = text.at
                if not out.settle(is_complete=(yield from self.read_calls(text, out))):
                    break
                yield from text.take(self.CLOSER)
                yield from text.skip_space()
            said = text.text[start : after - len(opener)].rstrip()
            out.content(text.text[start + len(said) : after])
            text.at = after
        yield from text.until((), out.content)

    def read_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        """After an opener. Returns whether they were well formed, as far as it can tell."""
        if not (yield from text.take("[")):
            return (yield from read_json_call(text, out))
        while (yield from read_json_call(text, out)):
            if not (yield from text.take(",")):
                return bool((yield from text.take("]")))
        return False


def read_json_call(text: Scanner, out: Listener) -> Waiting[bool]:
    """One in the usual order is passed on as it comes. Any other is read once it is whole."""
    if not (yield from text.take("{")):
        return False
    start = text.at
    head, bracket = yield from text.word("{", "}")
    if not (bracket == "{" and out.streams_calls and (found := _USUAL_HEAD.fullmatch(head))):
        text.at = start
        for call in (calls := read_calls("{" + (yield from _rest_of_object(text, len)))):
            out.call(call.name)
            out.arguments(call.arguments)
        return bool(calls)
    out.call(found[1])
    out.arguments("{")
    if not (arguments := (yield from _rest_of_object(text, out.arguments))):
        return False
    end = text.at
    rest = yield from _rest_of_object(text, len)
    if not (calls := read_calls("{" + head + "{" + arguments + rest)):
        text.at = end
    # Some arguments may have stood beside the others.
    known = json.loads("{" + arguments, strict=False) if calls else {}
    others = {
        k: v for call in calls for k, v in json.loads(call.arguments).items() if k not in known
    }
    out.arguments(", " * bool(known and others) + json.dumps(others, ensure_ascii=False)[1:])
    return bool(calls)


def _rest_of_object(text: Scanner, emit: Emit) -> Waiting[str]:
    """As the scanner has mended it, with its closing brace. Empty if it has none."""
    pieces: list[str] = []

    def keep(piece: str) -> None:
        pieces.append(piece)
        emit(piece)

    is_closed = yield from text.json_inside(keep)
    return "".join([*pieces, "}"]) * is_closed


def read_json_arguments(name: str, text: Scanner, out: Listener) -> Waiting[bool]:
    if not (name and (yield from text.take("{"))):
        return False
    out.call(name)
    out.arguments("{")
    is_closed = yield from text.json_inside(out.arguments)
    out.arguments("}" * is_closed)
    return is_closed


def quoted(text: str) -> str:
    """A piece of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
