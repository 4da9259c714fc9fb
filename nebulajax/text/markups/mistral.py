"""`[TOOL_CALLS]name[ARGS]{...}`, or in older models a list in JSON."""

import secrets

from nebulajax.text.markups.base import Listener, Markup, read_json_arguments
from nebulajax.text.scanner import Scanner, Waiting


class Mistral(Markup):
    SIGN = "[TOOL_CALLS]"
    THINK, END_THINK = "[THINK]", "[/THINK]"
    OPENERS, OTHER_TAGS = ("[TOOL_CALLS]",), ("[ARGS]", "[CALL_ID]")
    CALL_FORM = ("[TOOL_CALLS]", "[ARGS]", "")
    CALLS_FORM = ("", "", "")

    def new_call_id(self) -> str:
        return secrets.token_hex(5)[:9]  # Its templates refuse any other length.

    def read_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        yield from text.skip_space()
        if (yield from text.sees("[", "{")):
            return (yield from super().read_calls(text, out))
        name, end = yield from text.word("[ARGS]", "[CALL_ID]", "{")
        if end == "[CALL_ID]":
            yield from text.word("[ARGS]")
        text.at -= end == "{"
        return (yield from read_json_arguments(name.strip(), text, out))
