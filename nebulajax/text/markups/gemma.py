"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`."""

from nebulajax.text.arguments import GEMMA_QUOTE
from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import read_arguments, read_name
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting


class Gemma(Markup):
    SIGN = "<|tool_call>"
    THINK = "<|channel>thought"
    END_THINK = "<channel|>"
    OPENERS = ("<|tool_call>",)
    CLOSERS = ("<tool_call|>",)
    CONTROL_TAGS = (THINK, END_THINK, "<|channel>", "<|tool_response>", GEMMA_QUOTE)
    CALL_FORM = ("<|tool_call>call:", "", "<tool_call|>")
    CALLS_FORM = ("", "", "")
    CALLS_START = "<|tool_call>"

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        has_prefix = yield from text.take("call:", ":")
        if (yield from text.is_before("{", "[")):
            return (yield from super().read_calls(tag, text, out))
        name, end = yield from read_name(text, out, "{", "(", *self.end_tags)
        if not name or not (has_prefix or name in out.tools):
            return False
        text.at -= len(end)
        yield from read_arguments(name, text, out, self.end_tags)
        return True
