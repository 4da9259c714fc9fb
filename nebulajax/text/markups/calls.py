"""The forms of a call that several markups share.

Each reader returns whether there was a call. If not, it has told the listener nothing, and its
caller goes back and reads the same text in another way.
"""

import decimal
import json

import msgspec

from nebulajax.text.argument_types import ArgumentType
from nebulajax.text.arguments import ArgumentReader, ObjectWriter, is_json, json_of_text, quoted
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting, read_at_once
from nebulajax.text.tool_calls import split_call

Tags = tuple[str, ...]

_encode = msgspec.json.Encoder(decimal_format="number").encode


def read_name(text: Scanner, out: Listener, *ends: str) -> Waiting[tuple[str, str]]:
    """A tool's name, and which of `ends` follows it. The name is empty if it is only prose."""
    yield from text.skip_space()
    word, end = yield from text.word(*ends, "\n")
    name = word.strip().strip("\"'")
    is_a_name = name in out.tools or len(name.split()) == 1
    return name if is_a_name and not (yield from text.has_run_out()) else "", end


def read_arguments(name: str, text: Scanner, out: Listener, end_tags: Tags) -> Waiting[None]:
    """For a call whose name stood before them. Text that is no object is its one argument."""
    wanted = out.begin_call(name)
    if bracket := (yield from text.take("{", "(")):
        reader = ArgumentReader(text, end_tags)
        yield from reader.read_object(out.arguments, wanted, "}" if bracket == "{" else ")")
    else:
        raw, end = yield from text.word(*end_tags)
        text.at -= len(end)
        if not (yield from text.has_run_out()):
            out.arguments(_as_arguments(raw.strip(), wanted))


def read_json_calls(
    text: Scanner, out: Listener, end_tags: Tags, *, is_tagged: bool = True
) -> Waiting[bool]:
    """One or more, perhaps in a list or in a code block. With no tag, a call must name a tool."""
    yield from text.take("```json", "```")
    yield from text.take("[")
    count = 0
    while True:
        start = text.at
        yield from text.take(",", ";")
        if not (yield from _read_json_call(text, out, end_tags, is_tagged=is_tagged)):
            break
        count += 1
    if count and not (yield from text.has_run_out()):
        text.at = start
    return count > 0


def read_python_calls(text: Scanner, out: Listener, end_tags: Tags) -> Waiting[bool]:
    """As in `[f(a="x"), g()]`, after the first bracket. The first must name a tool."""
    start = text.at
    if not (yield from text.take(*(name + end for name in out.tools for end in ("(", ".call(")))):
        return False
    keyword, sign = yield from text.word("=", ")", '"', "'", ",", "\n\n")
    if not (keyword.strip().isidentifier() if sign == "=" else sign and not keyword.strip()):
        return False  # Its argument is neither named nor a string, so this is code or prose.
    text.at = start
    while True:
        name, end = yield from read_name(text, out, "(", "]")
        if not name or end != "(":
            text.at = start
            return True
        text.at -= 1
        yield from read_arguments(name.removesuffix(".call"), text, out, end_tags)
        if not (yield from text.take(",")):
            return True
        start = text.at


def _read_json_call(
    text: Scanner, out: Listener, end_tags: Tags, *, is_tagged: bool
) -> Waiting[bool]:
    """One that begins with its name is passed on as it comes. Any other is read whole first."""
    if not (yield from text.take("{")):
        return False
    start = text.at
    name = yield from read_leading_name(text)
    if not is_tagged and name not in out.tools:
        text.at = start
        if name or not (yield from text.take('"parameters"', '"arguments"', '"function"')):
            return False
    elif name and (yield from take_arguments_key(text)) and (yield from text.take("{")):
        yield from _stream_json_call(name, text, out, end_tags)
        return True
    text.at = start
    try:
        name, arguments = split_call((yield from _read_whole(text, end_tags)), keeps_digits=True)
    except ValueError:
        return False
    if not name or not (is_tagged or name in out.tools):
        return False
    wanted = out.begin_call(name)
    out.arguments(
        _as_arguments(arguments if isinstance(arguments, str) else _text_of(arguments), wanted)
    )
    return True


def read_leading_name(text: Scanner) -> Waiting[str]:
    """Inside an object: the value of `name`, if that is its first key apart from the type."""
    if (yield from text.take('"type"')):
        for expected in (":", '"function"', ","):
            yield from text.take(expected)
    for expected in ('"name"', ":", '"'):
        if not (yield from text.take(expected)):
            return ""
    name, end = yield from text.word('"', "\\", "\n")
    return name if end == '"' else ""


def take_arguments_key(text: Scanner) -> Waiting[bool]:
    """After a call's name."""
    yield from text.take(",")
    has_key = yield from text.take('"arguments"', '"parameters"')
    return bool(has_key and (yield from text.take(":")))


def _stream_json_call(name: str, text: Scanner, out: Listener, end_tags: Tags) -> Waiting[None]:
    """From inside its arguments."""
    wanted = out.begin_call(name)
    writer = ObjectWriter(out.arguments)
    if not (yield from ArgumentReader(text, end_tags).read_members(writer, wanted)):
        return
    if (yield from text.is_before(",")):  # Some arguments may stand beside the others.
        beside = yield from _read_whole(text, end_tags)
        if beside is None:
            return
        _, others = split_call({"arguments": {}} | beside | {"name": name}, keeps_digits=True)
        for key, value in others.items() if isinstance(others, dict) else ():
            if key not in writer.keys:
                reader = ArgumentReader(Scanner(_text_of(value), is_whole=True))
                read_at_once(reader.read_value(writer.member(key), wanted.of_key(key)))
    else:
        yield from text.take("}")
    writer.close()


def _read_whole(text: Scanner, end_tags: Tags) -> Waiting[dict[str, object] | None]:
    """The rest of an object. None if a limit cut it off."""
    pieces: list[str] = []
    yield from ArgumentReader(text, end_tags).read_object(pieces.append, ArgumentType())
    try:
        return json.loads("".join(pieces), parse_float=decimal.Decimal)
    except (ValueError, decimal.InvalidOperation):
        return None


def _text_of(value: object) -> str:
    try:
        return _encode(value).decode()
    except (UnicodeError, RecursionError):  # As with half of an emoji, which the reader replaces.
        return json.dumps(value, default=float)


def _as_arguments(raw: str, wanted: ArgumentType) -> str:
    """A JSON object. Other text goes to the tool's first argument, or else to one named `input`."""
    if not raw.strip():
        return "{}"
    inner = raw.removeprefix("```json").removeprefix("```").removesuffix("```")
    if inner.startswith('"{') and is_json(inner):  # It was encoded twice.
        inner = json.loads(inner, strict=False).encode(errors="replace").decode()
    text = Scanner(inner, is_whole=True)
    if read_at_once(text.take("{")):
        pieces: list[str] = []
        read_at_once(ArgumentReader(text).read_object(pieces.append, wanted))
        if read_at_once(text.is_before()):
            return "".join(pieces)
    key = next(iter(wanted.keys), "input")
    return f"{{{quoted(key)}: {json_of_text(raw, wanted.of_key(key))}}}"
