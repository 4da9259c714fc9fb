"""gpt-oss: a reply is a series of messages, and each one's header names its channel."""

import re

from nebulajax.text.markups.base import Listener, Markup, read_json_arguments
from nebulajax.text.scanner import Scanner, Waiting

_ENDS = ("<|end|>", "<|call|>", "<|return|>")

_UNMARKED = re.compile(r"\|>(analysis|final)\s+(?=[^<\s])")  # A header that lacks its end.


class Harmony(Markup):
    SIGN = "<|channel|>"
    THINK, END_THINK = "<|channel|>analysis<|message|>", "<|end|>"
    HEADER_END, ALWAYS_THINKS = "<|message|>", True
    OTHER_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
    CALL_FORM = ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
    AFTER_THINK, BEFORE_ANSWER = "<|start|>assistant", "<|channel|>final<|message|>"

    def read(self, text: Scanner, out: Listener, *, is_thinking: bool) -> Waiting[None]:
        header, begun = self.THINK * is_thinking, set[bool]()
        while (yield from text.has_more()):
            if not header and (yield from text.take("<|start|>", "<|channel|>", "to=")):
                start = text.at - len("to=")
                _, end = yield from text.word(self.HEADER_END)
                if not end and (unmarked := _UNMARKED.search(text.text, start)):
                    text.at = unmarked.end()
                header = text.text[start : text.at]
            if (tool := re.search(r"to=(?:functions\.)?([^\s<]+)", header)) and out.wants_calls:
                start = text.at
                if not out.settle(is_complete=(yield from read_json_arguments(tool[1], text, out))):
                    text.at = start
            is_reasoning = "|>analysis" in header
            emit = out.reasoning if is_reasoning else out.content
            if (yield from text.has_more()) and not (yield from text.sees(*_ENDS)):
                emit("\n\n" * (is_reasoning in begun))
                begun.add(is_reasoning)
            yield from text.until(_ENDS, emit)
            header = ""
