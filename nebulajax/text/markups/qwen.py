"""`<tool_call>` around JSON, as in Qwen3, or around tags for each argument, as in Qwen3.5."""

from nebulajax.text.argument_types import ArgumentType
from nebulajax.text.arguments import ArgumentReader, ObjectWriter, escaped, json_of_text
from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import read_name
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Emit, Scanner, Waiting

_CALL = "<tool_call>"
_END_CALL = "</tool_call>"
_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_AFTER_A_VALUE = (_PARAMETER, _END_FUNCTION, _END_CALL, _FUNCTION, _CALL)
_MOST_KEYS = 32  # That can end the value before them.


class Qwen(Markup):
    SIGN = _CALL
    OPENERS = (_CALL,)
    CLOSERS = (_END_CALL,)
    HINTS = (_FUNCTION,)
    CALLS_FORM = (f"{_CALL}\n", f"\n{_END_CALL}\n{_CALL}\n", f"\n{_END_CALL}")
    CALLS_START = _CALL
    TEXT_BEFORE_CALLS = "{}\n"

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        if tag == _CALL and not (yield from text.take(_FUNCTION)):
            return (yield from super().read_calls(tag, text, out))
        name, _ = yield from read_name(text, out, ">")
        if not name or not (tag == _CALL or name in out.tools):
            return False
        wanted = out.begin_call(name)
        writer = ObjectWriter(out.arguments)
        if (yield from text.take("{")):  # Some write JSON in place of the tags.
            reader = ArgumentReader(text, (_END_FUNCTION, *self.end_tags))
            if not (yield from reader.read_members(writer, wanted)):
                return True
        while tag := (yield from text.take(_PARAMETER, _END_PARAMETER)):
            if tag == _PARAMETER:
                yield from _read_parameter(text, writer, wanted)
        is_closed = yield from text.take(_END_FUNCTION)
        # Until the reply ends, a limit may yet cut it off in the middle of a tag.
        if not is_closed and not (yield from text.sees(f"\n{_END_CALL}", _END_CALL)):
            before = text.at
            yield from text.word(_CALL, _FUNCTION)
            if (yield from text.has_run_out()):
                return True
            text.at = before
        writer.close()
        return True


def _read_parameter(text: Scanner, writer: ObjectWriter, wanted: ArgumentType) -> Waiting[None]:
    """After its opening tag. Nothing marks a string, so the schema must say what the value is."""
    key, _ = yield from text.word(">", "\n")
    key = key.strip().strip("\"'")
    unwritten = [name for name in wanted.keys if name != key and name not in writer.keys]
    next_keys = [f"\n{_PARAMETER}{name}>" for name in unwritten[:_MOST_KEYS]]
    value_type = wanted.of_key(key)
    emit = writer.member(key)
    if value_type.is_only_text:
        emit('"')
        if (yield from _read_value(text, lambda piece: emit(escaped(piece)), next_keys)):
            emit('"')
    else:
        pieces: list[str] = []
        yield from _read_value(text, pieces.append, next_keys)
        emit(json_of_text("".join(pieces), value_type))


def _read_value(text: Scanner, emit: Emit, next_keys: list[str]) -> Waiting[bool]:
    """With its closing tag. Returns False if a limit cut it off.

    A value may hold any tag, so one ends it only if what follows fits. Where the model forgot the
    closing tag, the next argument or the end of the call ends the value too.
    """
    has_own_lines = bool((yield from text.sees("\n")))
    if has_own_lines and not (yield from text.sees(*next_keys)):
        text.at += 1
    closings = (f"\n{_END_PARAMETER}", _END_PARAMETER)
    call_ends = (f"\n{_END_FUNCTION}", _END_FUNCTION, f"\n{_END_CALL}")
    while tag := (yield from text.until((*closings, *call_ends, *next_keys), emit)):
        after_tag = text.at
        if tag in closings:
            is_expected = tag.startswith("\n") or not has_own_lines
            is_the_end = yield from _closes_the_value(text, next_keys, is_expected=is_expected)
        elif tag == f"\n{_END_FUNCTION}" and (yield from text.sees(f"\n{_END_CALL}")):
            is_the_end = True
        else:
            is_the_end = tag in next_keys or (yield from _ends_the_call(text))
        text.at = after_tag - len(tag) if is_the_end and tag not in closings else after_tag
        if is_the_end:
            return True
        emit(tag)
    return not (yield from text.has_run_out())


def _closes_the_value(text: Scanner, next_keys: list[str], *, is_expected: bool) -> Waiting[bool]:
    """Looks past a closing tag. It `is_expected` unless it stands inside one of a value's lines."""
    if not is_expected:
        if (yield from text.is_before(*(key.lstrip() for key in next_keys))):
            return True
        start = text.at
        yield from text.skip_space()
        if "\n" in text.text[start : text.at] and (yield from text.is_before(*_AFTER_A_VALUE)):
            return True
        return (yield from _ends_the_call(text))
    yield from text.take(_END_PARAMETER)  # Some write it twice.
    if (yield from text.is_before(*_AFTER_A_VALUE)):
        return True
    _, later = yield from text.word(_END_PARAMETER, _CALL)
    return later != _END_PARAMETER and not (yield from text.has_run_out())


def _ends_the_call(text: Scanner) -> Waiting[bool]:
    """Whether only the call's closing tags lie ahead, on their line at least."""
    yield from text.take(_END_FUNCTION)
    if (yield from text.take(_END_CALL)) and (yield from text.sees("\n")):
        return True
    return (yield from text.is_before(_CALL, _FUNCTION))
