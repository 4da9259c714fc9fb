"""DeepSeek's, which its distilled Llamas and Qwens write: a name, and then JSON in a code block."""

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import read_arguments, read_name
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting


def _tag(words: str) -> str:
    """Its tags have full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALLS = _tag("tool calls begin")
_END_CALLS = _tag("tool calls end")
_CALL = _tag("tool call begin")
_END_CALL = _tag("tool call end")
_SEPARATOR = _tag("tool sep")


class DeepSeek(Markup):
    SIGN = _CALLS
    OPENERS = (_CALLS, _CALL, "<tool_call>")
    CLOSERS = (_END_CALL, _END_CALLS, "</tool_call>")
    OTHER_TAGS = (_SEPARATOR,)
    CALL_FORM = (f"{_CALL}function{_SEPARATOR}", "\n```json\n", f"\n```{_END_CALL}")
    CALLS_FORM = (_CALLS, "\n", _END_CALLS)
    CALLS_START = _CALLS

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        yield from text.take(_CALL)
        if (yield from text.is_before("{", "[")):
            return (yield from super().read_calls(tag, text, out))
        # Later models leave out the word, and put the name before the separator.
        has_type = yield from text.take(f"function{_SEPARATOR}")
        name, end = yield from read_name(text, out, _SEPARATOR, "```", "{", *self.end_tags)
        if not name or not (has_type or end == _SEPARATOR or name in out.tools):
            return False
        if end != _SEPARATOR:
            text.at -= len(end)
        yield from text.take("```json", "```")
        yield from read_arguments(name, text, out, ("\n```" + _END_CALL, *self.end_tags))
        return True
