"""Calls in JSON after some other tag: Granite 3's, Phi-4-mini's and Llama 3's."""

from nebulajax.text.markups.base import Listener, Markup, read_json_call
from nebulajax.text.scanner import Scanner, Waiting


class Granite(Markup):
    SIGN = "<|tool_call|>"
    OPENERS, CLOSER = ("<|tool_call|>", "<tool_call>"), "</tool_call>"
    CALLS_FORM = ("<|tool_call|>[", ", ", "]")

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        if text.at and (yield from text.take("<response>")):  # After its reasoning.
            end = yield from text.until(("</response>", *self.OPENERS), out.content)
            text.at -= len(end) * (end in self.OPENERS)
        yield from super().read_answer(text, out)


class Phi(Markup):
    SIGN = "<|/tool|>"
    OPENERS, CLOSER = ("<|tool_call|>", "functools["), "<|/tool_call|>"
    CALLS_FORM = ("<|tool_call|>[", ", ", "]<|/tool_call|>")
    TOOLS_IN_SYSTEM = True

    def read_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        text.at -= text.text[text.at - 1] == "["
        return (yield from super().read_calls(text, out))


class Llama(Markup):
    """It mostly writes a call with no tag at all, as its whole answer."""

    SIGN = "ipython"
    OPENERS, CLOSER = ("<|python_tag|>", "<tool_call>"), "</tool_call>"
    CALL_FORM = ('{"name": "', '", "parameters": ', "}")
    CALLS_FORM = ("", "; ", "")

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        while out.wants_calls:
            start = text.at
            yield from text.take("<|python_tag|>")
            yield from text.take(";")
            yield from text.skip_space()
            if not (
                (yield from _names_a_tool(text, out))
                and out.settle(is_complete=(yield from read_json_call(text, out)))
            ):
                text.at = start
                break
        yield from super().read_answer(text, out)


def _names_a_tool(text: Scanner, out: Listener) -> Waiting[bool]:
    """An answer in JSON may well have a name too."""
    start, name = text.at, ""
    if (yield from text.take("{")):
        if (yield from text.take('"type"')):
            for each in (":", '"function"', ","):
                yield from text.take(each)
        if (
            (yield from text.take('"name"'))
            and (yield from text.take(":"))
            and (yield from text.take('"'))
        ):
            name, _ = yield from text.word('"')
    text.at = start
    return bool(out.schema_of(name))
