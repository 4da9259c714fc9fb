"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,2]}<tool_call|>`."""

from nebulajax.text.markups.base import PYTHONS, Listener, Markup, quoted
from nebulajax.text.scanner import Scanner, Waiting

_QUOTE = '<|"|>'


class Gemma(Markup):
    SIGN = "<|tool_call>"
    THINK, END_THINK = "<|channel>thought", "<channel|>"
    OPENERS, CLOSER = ("<|tool_call>",), "<tool_call|>"
    OTHER_TAGS = ("<|channel>", _QUOTE)
    CALL_FORM = ("<|tool_call>call:", "", "<tool_call|>")
    CALLS_FORM = ("", "", "")

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        yield from text.take(self.END_THINK)  # With no thought, it may still close one.
        yield from super().read_answer(text, out)

    def read_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        if not (yield from text.take("call:")):
            return False
        name, end = yield from text.word("{", self.CLOSER)
        if not (name and end == "{"):
            return False
        out.call(name)
        out.arguments("{")
        depth = 1
        while depth:
            bare, mark = yield from text.word(_QUOTE, '"', *"{}[],:", self.CLOSER)
            bare = bare.strip()
            out.arguments(f'"{quoted(bare)}"' if bare and mark == ":" else PYTHONS.get(bare, bare))
            if mark == _QUOTE:
                out.arguments('"')
                mark = '"' * bool(
                    (yield from text.until((_QUOTE,), lambda e: out.arguments(quoted(e))))
                )
            elif mark == '"':
                out.arguments(mark)
                yield from text.json_string(out.arguments)
                continue
            if mark in ("", self.CLOSER):
                return False
            out.arguments(mark)
            depth += (mark in "{[") - (mark in "}]")
        return True
