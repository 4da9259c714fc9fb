"""gpt-oss: a reply is a series of messages, and each one's header names its channel."""

import re

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import Tags, read_arguments
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Emit, Scanner, Waiting

_STARTS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_IN_HEADERS = ("<|constrain|>", "<|message|>")
_RECIPIENT = re.compile(r"to=(?!(?:assistant|user)(?:[\s<]|$))(?:functions\.)?([^\s<{]+)")
_UNMARKED = re.compile(r"\|>(analysis|final)\s+(?=[^<\s])(?!to=)")  # A header that lacks its end.


class Harmony(Markup):
    SIGN = "<|channel|>"
    THINK = "<|channel|>analysis<|message|>"
    END_THINK = "<|end|>"
    HEADER_END = "<|message|>"
    ALWAYS_THINKS = True
    OTHER_TAGS = (*_STARTS, *_IN_HEADERS)
    CALL_FORM = ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")
    AFTER_THINK = "<|start|>assistant"
    BEFORE_ANSWER = "<|channel|>final<|message|>"
    CALLS_START = "<|start|>assistant"
    TEXT_BEFORE_CALLS = "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>"

    @property
    def end_tags(self) -> Tags:
        return (*_ENDS, *_STARTS)

    def read(self, text: Scanner, out: Listener, *, is_thinking: bool) -> Waiting[None]:
        if is_thinking:
            yield from self._read_message(text, out.reasoning)
        while (yield from text.has_more()):
            header = yield from self._read_header(text)
            recipient = _RECIPIENT.search(header)
            out.new_paragraph()
            if recipient and out.tools and not (yield from text.has_run_out()):
                yield from read_arguments(recipient[1], text, out, self.end_tags)
                while (yield from text.take("}")):
                    pass
                yield from text.skip_space()
            # With no tools to run it, a message to one is still no answer.
            is_reasoning = "|>analysis" in header or (recipient and not out.tools)
            yield from self._read_message(text, out.reasoning if is_reasoning else out.content)

    def _read_header(self, text: Scanner) -> Waiting[str]:
        """It is empty if the message has none."""
        start = text.at
        if not (yield from text.take(*_STARTS, "to=")):
            return ""
        _, end = yield from text.word(self.HEADER_END, "{", *_ENDS)
        if end != self.HEADER_END:
            text.at -= len(end)
            if unmarked := _UNMARKED.search(text.text, start, text.at):
                text.at = unmarked.end()
        return text.text[start : text.at]

    def _read_message(self, text: Scanner, emit: Emit) -> Waiting[None]:
        """With its end, or up to the next header if the model forgot that."""
        while (tag := (yield from text.until((*self.end_tags, *_IN_HEADERS), emit))) in _IN_HEADERS:
            pass
        if tag in _STARTS:
            text.at -= len(tag)
