"""What most markups share: reasoning between two tags, and then text with calls in it."""

import json
import secrets
from typing import Any

from nebulajax.text.markups.calls import Tags, read_json_calls, read_python_calls
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting

# What looks like a call and is none is read again. This bounds how often that can happen.
_MOST_REREAD_CHARACTERS = 1 << 20


class Markup:
    SIGN = ""  # What its chat templates contain.
    THINK = "<think>"
    END_THINK = "</think>"
    OPENERS: Tags = ()  # Of a call, or of a list of them.
    CLOSERS: Tags = ()
    HINTS: Tags = ()  # Ordinary text that begins a call if a tool's name follows.
    WEAK_HINTS: Tags = ()  # Those of them that an example in an answer would begin with too.
    CONTROL_TAGS: Tags = ()  # They are never part of an answer, even in a chat with no tools.
    OTHER_TAGS: Tags = ()  # Any more that may be special tokens, and must not be skipped.
    HEADER_END = ""  # If an answer has a header.
    ALWAYS_THINKS = False
    TOOLS_IN_SYSTEM = False  # Whether the template looks for them in the system message.

    # How a grammar makes the model write. The arguments are then always JSON.
    CALL_FORM = ('{"name": "', '", "arguments": ', "}")  # Around a call's name and arguments.
    CALLS_FORM: tuple[str, str | None, str] = ("", None, "")  # Before, between and after calls.
    AFTER_THINK = BEFORE_ANSWER = ""

    # For a template that has no place for text beside calls: what it begins their turn with, and
    # how the model writes text before that.
    CALLS_START = ""
    TEXT_BEFORE_CALLS = "{}"

    @property
    def tags(self) -> Tags:
        of_calls = (*self.OPENERS, *self.CLOSERS)
        return (self.THINK, self.END_THINK, *of_calls, *self.CONTROL_TAGS, *self.OTHER_TAGS)

    @property
    def reasoning_tags(self) -> Tags:
        """Those at which a template may cut the assistant's text, or for which it may refuse it."""
        return tuple(
            filter(None, (self.THINK, self.END_THINK, self.HEADER_END, *self.CONTROL_TAGS))
        )

    @property
    def end_tags(self) -> Tags:
        """Those that end a call's arguments, whatever the model left open."""
        return (*self.CLOSERS, *self.OPENERS)

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def write_calls(self, calls: list[dict[str, Any]]) -> str:
        """For a template that has no place for a conversation's earlier ones."""
        before, between, after = self.CALLS_FORM
        opening, middle, closing = self.CALL_FORM
        written = []
        for call in calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            written.append(opening + call["name"] + middle + arguments + closing)
        return before + ("\n" if between is None else between).join(written) + after

    def read(self, text: Scanner, out: Listener, *, is_thinking: bool) -> Waiting[None]:
        if is_thinking or (yield from text.take(self.THINK)):
            yield from self._read_reasoning(text, out)
        elif (yield from text.take(self.END_THINK)):  # With no thought, it may still close one.
            yield from text.skip_space()
        yield from self.read_answer(text, out)

    def read_answer(self, text: Scanner, out: Listener) -> Waiting[None]:
        if out.tools:
            start = text.at
            if (yield from self.read_untagged_calls(text, out)):
                yield from self._skip_the_end_of_calls(text)
            else:
                text.at = start
        starts = (*self.OPENERS, *self.HINTS) if out.tools else ()
        tags = (*starts, *self.CONTROL_TAGS, *(self.CLOSERS if out.tools else ()))
        reread = 0
        while tag := (yield from text.until(tags, out.content, trims=True)):
            space = text.trimmed
            after_tag = text.at
            if tag == self.THINK:
                out.new_paragraph()
                yield from self._read_reasoning(text, out)
                continue
            if tag in starts and reread < _MOST_REREAD_CHARACTERS:
                if (yield from self._read_calls_after_prose(tag, text, out)):
                    yield from self._skip_the_end_of_calls(text)
                    continue
                if tag in self.OPENERS and (yield from text.has_run_out()):
                    return  # A limit cut the call off before it had a name.
                reread += text.at - after_tag
                text.at = after_tag
            is_quoted = (
                text.text.endswith(f"`{tag}", 0, after_tag) and (yield from text.peek(1)) == "`"
            )
            out.content(space + tag if tag in self.HINTS or is_quoted else space)

    def read_untagged_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        """At the start of an answer. Any model may have been taught to write them as Python."""
        if not (yield from text.take("[")):
            return False
        return (yield from read_python_calls(text, out, self.end_tags))

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        """After `tag`, an opener or a hint. Returns whether there were any."""
        return (yield from read_json_calls(text, out, self.end_tags))

    def _read_calls_after_prose(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        """With no tag at all, they must end the reply. Otherwise they are an example in it."""
        if tag in self.WEAK_HINTS:
            after_tag = text.at
            if not (yield from self._only_calls(tag, text, out)):
                return False
            text.at = after_tag
        return (yield from self.read_calls(tag, text, out))

    def _skip_the_end_of_calls(self, text: Scanner) -> Waiting[None]:
        while (yield from text.take("}", "]", ";", *self.CLOSERS)):
            pass
        before_fence = text.at
        if (yield from text.take("```")) and not (yield from text.is_before(*self.end_tags)):
            text.at = before_fence  # It opens a block of the answer's.
        yield from text.take(*self.CLOSERS, self.END_THINK)
        yield from text.skip_space()

    def _read_reasoning(self, text: Scanner, out: Listener) -> Waiting[None]:
        """Up to its closing tag, or up to calls that end the reply, where the model forgot that."""
        starts = (*self.OPENERS, *self.HINTS) if out.tools else ()
        reread = 0
        yield from text.skip_space()
        while True:
            tag = yield from text.until((self.END_THINK, *starts), out.reasoning, trims=True)
            if tag not in starts:
                yield from text.skip_space()
                return
            space = text.trimmed
            after_tag = text.at
            if reread < _MOST_REREAD_CHARACTERS and (yield from self._only_calls(tag, text, out)):
                text.at = after_tag - len(tag)
                return
            reread += text.at - after_tag
            text.at = after_tag
            out.reasoning(space + tag)

    def _only_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        """Looks ahead from `tag`: whether the rest of the reply is nothing but calls."""
        while tag and (yield from self.read_calls(tag, text, Listener(out.tools))):
            yield from self._skip_the_end_of_calls(text)
            if not (yield from text.has_more()):
                return not text.is_cut_off
            tag = yield from text.take(*self.OPENERS, *self.HINTS)
        return False
