"""`[TOOL_CALLS]name[ARGS]{...}`, or in older models a list in JSON."""

import secrets

from nebulajax.text.markups.base import Markup
from nebulajax.text.markups.calls import read_arguments, read_name
from nebulajax.text.markups.listener import Listener
from nebulajax.text.scanner import Scanner, Waiting


class Mistral(Markup):
    SIGN = "[TOOL_CALLS]"
    THINK = "[THINK]"
    END_THINK = "[/THINK]"
    OPENERS = ("[TOOL_CALLS]",)
    CONTROL_TAGS = (THINK, END_THINK)
    OTHER_TAGS = ("[ARGS]", "[CALL_ID]")
    CALL_FORM = ("[TOOL_CALLS]", "[ARGS]", "")
    CALLS_FORM = ("", "", "")
    CALLS_START = "[TOOL_CALLS]"

    def new_call_id(self) -> str:
        return secrets.token_hex(5)[:9]  # Its templates refuse any other length.

    def read_calls(self, tag: str, text: Scanner, out: Listener) -> Waiting[bool]:
        if (yield from text.is_before("[", "{")):
            return (yield from super().read_calls(tag, text, out))
        name, end = yield from read_name(text, out, "[ARGS]", "[CALL_ID]", "{", *self.OPENERS)
        if end == "[CALL_ID]":
            _, end = yield from text.word("[ARGS]", "{")
        if not name or not (end in ("[ARGS]", "{") or name in out.tools):
            return False
        if end != "[ARGS]":
            text.at -= len(end)
        yield from read_arguments(name, text, out, self.end_tags)
        return True
