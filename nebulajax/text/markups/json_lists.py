"""Calls as a list in JSON, after some tag: Granite 3's and Phi-4-mini's."""

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting


class Granite(Markup):
    SIGN = "<|tool_call|>"
    OPENERS = ("<|tool_call|>", "<tool_call>")
    CLOSERS = ("</tool_call>",)
    CALLS_FORM = ("<|tool_call|>[", ", ", "]")

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        if text.at and (yield from text.take("<response>")):  # After its reasoning.
            end = yield from text.until(("</response>", *self.OPENERS), out.content)
            if end in self.OPENERS:
                text.at -= len(end)
        yield from super().read_answer(text, out)


class Phi(Markup):
    SIGN = "<|/tool|>"
    OPENERS = ("<|tool_call|>",)
    CLOSERS = ("<|/tool_call|>",)
    HINTS = ("functools[",)
    CALLS_FORM = ("<|tool_call|>[", ", ", "]<|/tool_call|>")
    TOOLS_IN_SYSTEM = True
