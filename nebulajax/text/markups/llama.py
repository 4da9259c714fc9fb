"""Llama 3 mostly writes a call with no tag at all: in JSON, or as Python would."""

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import (
    read_arguments,
    read_json_calls,
    read_leading_name,
    read_name,
    read_python_calls,
    take_arguments_key,
)
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting


class Llama(Markup):
    SIGN = "ipython"
    OPENERS = ("<|python_tag|>", "<tool_call>")
    CLOSERS = ("</tool_call>", "</function>")
    WEAK_HINTS = ("{", "[", "```json")
    HINTS = (*WEAK_HINTS, "<function=")
    CALL_FORM = ('{"name": "', '", "parameters": ', "}")
    CALLS_FORM = ("", "; ", "")
    CALLS_START = '{"name": "'
    TEXT_BEFORE_CALLS = "{}\n\n"

    def read_untagged_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        start = text.at
        if (yield from super().read_untagged_calls(text, out)):
            return True
        text.at = start
        return (yield from read_json_calls(text, out, self.end_tags, is_tagged=False))

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        if tag == "<function=":
            return (yield from self._read_function(text, out))
        after_tag = text.at
        if tag in ("[", *self.OPENERS):
            yield from text.take("[")
            if (yield from read_python_calls(text, out, self.end_tags)):
                return True
            text.at = after_tag
        if tag in self.OPENERS:
            return (yield from super().read_calls(tag, text, out))
        # In prose, an object that only has a tool's name may well be something else.
        text.at -= len(tag)
        start = text.at
        yield from text.take("```json")
        yield from text.take("[")
        is_a_call = (yield from text.take("{")) and (yield from _is_a_whole_call(text, out))
        text.at = start if is_a_call else after_tag
        return bool(is_a_call) and (yield from self.read_untagged_calls(text, out))

    def _read_function(self, text: Scanner, out: Listener) -> Waiting[bool]:
        name, end = yield from read_name(text, out, ">")
        if name not in out.tools or end != ">":
            return False
        yield from read_arguments(name, text, out, self.end_tags)
        return True


def _is_a_whole_call(text: Scanner, out: Listener) -> Waiting[bool]:
    """Inside an object: whether it begins with a tool's name and arguments, or with arguments."""
    if (yield from text.take('"parameters"', '"arguments"')):
        return True
    name = yield from read_leading_name(text)
    return name in out.tools and (yield from take_arguments_key(text))
