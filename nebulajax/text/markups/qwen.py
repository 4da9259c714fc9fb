"""`<tool_call>` around JSON, as in Qwen3, or around tags for each argument, as in Qwen3.5."""

import contextlib
import itertools
import json
from typing import Any

from nebulajax.text.markups.base import PYTHONS, Listener, Markup, quoted
from nebulajax.text.scanner import Scanner, Waiting

_ENDS = ("\n</parameter>", "</parameter>")
_MOST_KEYS = 32


class Qwen(Markup):
    SIGN = "<tool_call>"
    OPENERS, CLOSER = ("<tool_call>",), "</tool_call>"
    CALLS_FORM = ("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")

    def read_calls(self, text: Scanner, out: Listener) -> Waiting[bool]:
        if not (yield from text.take("<function=")):
            return (yield from super().read_calls(text, out))
        name, end = yield from text.word(">", "\n")
        if not (name and end == ">"):
            return False
        out.call(name)
        schemas, separator = out.schema_of(name).get("properties"), "{"
        schemas = dict(schemas) if isinstance(schemas, dict) else {}
        while (yield from text.take("<parameter=")):
            key, _ = yield from text.word(">")
            out.arguments(f'{separator}"{quoted(key)}": ')
            text.at += len((yield from text.sees("\n")))
            types = _types(schemas.pop(key, None))
            # Where the model forgets the closing tag, what must follow it ends the value too.
            others = [f"\n<parameter={each}>" for each in itertools.islice(schemas, _MOST_KEYS)]
            ends = (*_ENDS, "\n</function>\n</tool_call>", *others)
            if not (end := (yield from _read_value(text, out, types, ends))):
                return False
            text.at -= len(end) * (end not in _ENDS)
            separator = ", "
        is_closed = bool((yield from text.take("</function>")))
        out.arguments(("{}" if separator == "{" else "}") * is_closed)
        return is_closed


def _read_value(
    text: Scanner, out: Listener, types: set[str], ends: tuple[str, ...]
) -> Waiting[str]:
    """Nothing marks a string, so the tool's schema must say what a value is. Gives its end."""
    if types == {"string"}:
        out.arguments('"')
        end = yield from text.until(ends, lambda piece: out.arguments(quoted(piece)))
        out.arguments('"' * bool(end))
        return end
    raw, end = yield from text.word(*ends)
    value, spelled = f'"{quoted(raw)}"', PYTHONS.get(raw.strip(), raw.strip())
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(spelled, parse_constant=int)  # Which refuses NaN.
        if types - {"null"} != {"string"} or parsed is None:
            value = spelled
    out.arguments(value)
    return end


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type", [])
    types = {
        each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
    }
    if isinstance(values := schema.get("enum"), list) and all(isinstance(e, str) for e in values):
        types.add("string")
    others = schema.get("anyOf") or schema.get("oneOf")
    return types.union(*map(_types, others if isinstance(others, list) else []))
