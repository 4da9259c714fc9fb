"""Turns a call's arguments into valid JSON as they come, with the types of the tool's schema.

One reader takes JSON, Python's literals and Gemma's notation, and the slips that models make in
them. It never fails: whatever the model left open, it closes. Only a text that a limit cut off
stays unfinished, since a command that is cut short must not pass for a whole one.
"""

import json
import re

from nebulajax.text.argument_types import ArgumentType
from nebulajax.text.scanner import Emit, Scanner, Waiting, read_at_once

GEMMA_QUOTE = '<|"|>'

_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_RAW_QUOTES = ('r"', "r'")  # Python's, with no escapes.
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPED = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_CODE_UNIT = re.compile(r"\\u([0-9a-fA-F]{4})")
_NUMBER = re.compile(r"([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?([eE][+-]?\d+)?", re.ASCII)
_MAX_DEPTH = 48  # Anything deeper is read as text, so that the stack is bounded.


class ObjectWriter:
    """Writes a JSON object or array. A member for which nothing is written is left out."""

    def __init__(self, emit: Emit, opening: str = "{") -> None:
        self._emit = emit
        self._closing = _CLOSING[opening]
        self.keys: list[str | None] = []  # Of the members written. An array's are None.
        emit(opening)

    def member(self, key: str | None) -> Emit:
        """Returns where to write its value."""
        count_before = len(self.keys)

        def write(piece: str) -> None:
            if piece and len(self.keys) == count_before:
                self._emit(", " if self.keys else "")
                self._emit("" if key is None else f"{quoted(key)}: ")
                self.keys.append(key)
            self._emit(piece)

        return write

    def close(self) -> None:
        self._emit(self._closing)


class ArgumentReader:
    def __init__(self, text: Scanner, end_tags: tuple[str, ...] = (), depth: int = 0) -> None:
        """Outside a string, any of `end_tags` ends the arguments. It is left to be read."""
        self._text = text
        self._end_tags = end_tags
        self._depth = depth
        self._known_keys: set[str] = set()  # Of the objects that it has met.

    def read_object(self, emit: Emit, wanted: ArgumentType, closing: str = "}") -> Waiting[None]:
        """After its opening bracket."""
        writer = ObjectWriter(emit)
        if (yield from self.read_members(writer, wanted, closing)):
            writer.close()

    def read_members(
        self, writer: ObjectWriter, wanted: ArgumentType, closing: str = "}"
    ) -> Waiting[bool]:
        """Up to and with `closing`. Returns False if a limit cut them off."""
        text = self._text
        self._known_keys.update(wanted.keys)
        while True:
            while (yield from text.take("//")):  # A comment.
                yield from text.word("\n")
            yield from text.skip_space()
            if (yield from text.is_before(*self._end_tags)):
                return not (yield from text.has_run_out())
            if mark := (yield from text.take(closing, ",", "]")):
                if mark == closing:
                    return True
                continue
            start = text.at
            key = yield from self._read_key(closing)
            if key is None and (yield from text.has_run_out()):
                return False
            if key is None:
                text.at = start
                unused = [name for name in wanted.keys if name not in writer.keys]
                if closing != ")" or not unused:
                    return True  # The model forgot to close it, and prose follows.
                key = unused[0]  # A positional argument.
            yield from self.read_value(writer.member(key), wanted.of_key(key), closing)
            if text.at == start:
                return True

    def read_value(self, emit: Emit, wanted: ArgumentType, closing: str = "}") -> Waiting[None]:
        """`closing` is the bracket of whatever holds the value."""
        text = self._text
        yield from text.skip_space()
        if quote := (yield from text.take(*_QUOTES, *_RAW_QUOTES)):
            yield from self._read_string(emit, wanted, quote, closing)
        elif self._depth < _MAX_DEPTH and (bracket := (yield from text.take(*_CLOSING))):
            self._depth += 1
            yield from self._read_container(emit, wanted, bracket)
            self._depth -= 1
        else:
            word, end = yield from text.word(",", "\n", "}", closing, *self._end_tags)
            text.at -= len(end)
            if word or not (yield from text.has_run_out()):
                emit(_json_of_word(word.strip(), wanted))

    def _read_key(self, closing: str) -> Waiting[str | None]:
        """With the colon or equals sign after it. None if what comes is no key."""
        text = self._text
        if quote := (yield from text.take(*_QUOTES)):
            pieces: list[str] = []
            yield from self._read_characters(pieces.append, quote, closing=None)
            has_sign = yield from text.take(":", "=")
            is_a_key = has_sign or (closing == "}" and not (yield from text.has_run_out()))
            return "".join(pieces) if is_a_key else None
        never_in_a_key = '{}"' if closing == "}" else '{}[]()"'
        word, end = yield from text.word(":", "=", ",", "\n", *never_in_a_key, *self._end_tags)
        if end in (":", "="):
            return word.strip()
        text.at -= len(end)
        return word.strip() if end in (",", "}") and closing == "}" else None

    def _read_container(self, emit: Emit, wanted: ArgumentType, bracket: str) -> Waiting[None]:
        kind = "object" if bracket == "{" else "array"
        read = self.read_object if kind == "object" else self._read_array
        if not wanted.allows(kind) and wanted.allows("string"):
            emit('"')
            yield from read(lambda piece: emit(escaped(piece)), ArgumentType(), _CLOSING[bracket])
            emit('"')
        elif not wanted.allows(kind) and wanted.allows("array"):
            emit("[")
            yield from read(emit, wanted.of_item(0), _CLOSING[bracket])
            emit("]")
        else:
            yield from read(emit, wanted, _CLOSING[bracket])

    def _read_array(self, emit: Emit, wanted: ArgumentType, closing: str) -> Waiting[None]:
        text = self._text
        writer = ObjectWriter(emit, "[")
        while not (yield from text.take(closing)):
            yield from text.skip_space()
            if (yield from text.is_before("}", *self._end_tags)):
                if (yield from text.has_run_out()):
                    return
                break
            if not (yield from text.take(",")):
                item_type = wanted.of_item(len(writer.keys))
                yield from self.read_value(writer.member(None), item_type, closing)
        writer.close()

    def _read_string(
        self, emit: Emit, wanted: ArgumentType, quote: str, closing: str
    ) -> Waiting[None]:
        if wanted.allows("string"):
            emit('"')
            is_closed = yield from self._read_characters(
                lambda piece: emit(escaped(piece)), quote, closing
            )
            emit('"' if is_closed else "")
        else:
            pieces: list[str] = []
            yield from self._read_characters(pieces.append, quote, closing)
            emit(json_of_text("".join(pieces), wanted, self._depth + 1))

    def _read_characters(self, emit: Emit, quote: str, closing: str | None) -> Waiting[bool]:
        """Of a string, after its opening quote. Returns False if a limit cut it off.

        `closing` is the bracket of whatever holds it as a value. A key has none.
        """
        text = self._text
        escape = () if quote in (GEMMA_QUOTE, *_RAW_QUOTES) else ("\\",)
        quote = quote.removeprefix("r")
        inner_quotes = 0
        while mark := (yield from text.until((quote, *escape, "}", *self._end_tags), emit)):
            if mark == "\\":
                emit((yield from self._read_escape(quote)))
            elif mark == quote:
                if closing is None or len(quote) > 1:
                    return True
                after_quote = text.at
                is_the_end = yield from self._ends_a_string(closing, inner_quotes)
                text.at = after_quote
                if is_the_end:
                    return True
                inner_quotes += 1
                emit(mark)
            elif (yield from self._only_closes_the_reply()):
                text.at -= len(mark)
                return True
            else:
                emit(mark)
        return not (yield from text.has_run_out())

    def _ends_a_string(self, closing: str, inner_quotes: int) -> Waiting[bool]:
        """Looks past a quote. Models forget to escape them, so what follows must fit.

        Once the string has had an unescaped one, it may well be code, and the signs must be surer.
        """
        text = self._text
        if (yield from text.is_before(*self._end_tags)) or (
            yield from self._only_closes_the_reply()
        ):
            return True
        is_paired = inner_quotes % 2 == 0
        if (yield from text.take(closing, "}")):
            return not inner_quotes or (
                is_paired and (yield from text.is_before(",", *_CLOSING.values(), *self._end_tags))
            )
        if not ((yield from text.sees("\n")) or (yield from text.is_before(","))):
            return False
        has_comma = yield from text.take(",")
        if closing == "]" or (yield from text.is_before(closing, "//", *self._end_tags)):
            return is_paired and bool(has_comma)
        yield from text.skip_space()
        key = yield from self._read_key(closing)
        if key is None or text.text[text.at - 1] not in ":=":  # No key, or a positional argument.
            may_lack_a_key = closing == ")" or (yield from text.has_run_out())
            return is_paired and bool(has_comma) and may_lack_a_key
        return key in self._known_keys or (is_paired and bool(has_comma))

    def _only_closes_the_reply(self) -> Waiting[bool]:
        """Whether just a few brackets and tags remain, so that the closing quote was forgotten."""
        text = self._text
        start = text.at
        for _ in range(4):
            yield from text.take(*_CLOSING.values(), *self._end_tags)
        is_the_end = yield from text.is_before()
        text.at = start
        return is_the_end and not text.is_cut_off

    def _read_escape(self, quote: str) -> Waiting[str]:
        """After a backslash. One that begins no escape stands for itself."""
        text = self._text
        letter = yield from text.peek(1)
        if letter in _ESCAPED or letter == quote[0]:
            text.at += 1
            return _ESCAPED.get(letter, letter)
        if letter != "u" or not (first := _CODE_UNIT.match("\\" + (yield from text.peek(5)))):
            return "\\"
        text.at += 5
        units = first[1]
        if 0xD800 <= int(units, 16) < 0xDC00:
            second = _CODE_UNIT.match((yield from text.peek(6)))
            if second and 0xDC00 <= int(second[1], 16) < 0xE000:
                text.at += 6
                units += second[1]
        return bytes.fromhex(units).decode("utf-16-be", errors="replace")


def json_of_text(raw: str, wanted: ArgumentType, depth: int = 0) -> str:
    """For a value that was written as plain text. It is empty if there is no value to give."""
    stripped = raw.strip()
    if wanted.is_only_text or depth > _MAX_DEPTH:
        return quoted(raw)
    if stripped[:1] in _CLOSING:
        kind = "object" if stripped[0] == "{" else "array"
        is_named = kind in wanted.named or (not wanted.allows("string") and "array" in wanted.named)
        if is_named or (wanted.allows(kind) and is_json(stripped)):
            pieces: list[str] = []
            text = Scanner(stripped, is_whole=True)
            read_at_once(ArgumentReader(text, depth=depth).read_value(pieces.append, wanted))
            if text.at == len(stripped):
                return "".join(pieces)
    if not wanted.allows("string") and stripped.startswith('"') and is_json(stripped):
        return json_of_text(
            json.loads(stripped).encode(errors="replace").decode(), wanted, depth + 1
        )
    written = _json_of_word(stripped, wanted)
    return quoted(raw) if written.startswith('"') else written


def _json_of_word(word: str, wanted: ArgumentType, *, may_wrap: bool = True) -> str:
    """For a value with no quotes or brackets. It is empty if there is no value to give."""
    if not word:
        return '""' if wanted.allows("string") else "null" if wanted.allows("null") else ""
    kind, written = _read_scalar(word, wanted)
    if kind == "null" or wanted.allows(kind):
        return written
    if wanted.allows("string"):
        return quoted(word)
    if wanted.allows("boolean") and written in ("0", "1"):
        return "true" if written == "1" else "false"
    if wanted.allows("array") and may_wrap:
        return f"[{_json_of_word(word, wanted.of_item(0), may_wrap=False)}]"
    return written


def _read_scalar(word: str, wanted: ArgumentType) -> tuple[str, str]:
    """The JSON type that a bare word has by its looks, and its JSON. A number keeps its digits."""
    constant = _CONSTANTS.get(word.lower())
    if constant and (word != "none" or not wanted.allows("string")):
        return "null" if constant == "null" else "boolean", constant
    if not (found := _NUMBER.fullmatch(word)):
        return "string", quoted(word)
    sign, whole, fraction, exponent = found.groups("")
    looks_like_a_code = sign == "+" or (whole.startswith("0") and whole != "0")
    if looks_like_a_code and wanted.allows("string"):
        return "string", quoted(word)
    if not wanted.allows("number") and not fraction.strip("0"):
        fraction = ""
    written = sign.strip("+") + (whole.lstrip("0") or "0")
    if fraction:
        return "number", f"{written}.{fraction}{exponent}"
    return "integer", written + exponent


def is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """A piece of a JSON string."""
    return quoted(text)[1:-1]
