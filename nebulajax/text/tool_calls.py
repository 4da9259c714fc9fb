"""Reads a tool call in any of the shapes that models write and clients send, losing nothing."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

_ARGUMENTS = ("arguments", "parameters", "args")
_ENVELOPE = ("name", "id", "type", "index")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON.


def read_calls(text: str) -> list[ToolCall]:
    """Those of one pair of tags. With none, the text should be kept as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        parsed = json.loads(text, strict=False)  # Models put line breaks in strings.
        calls = []
        for each in parsed if isinstance(parsed, list) else [parsed]:
            name, arguments = _parts(each)
            if not isinstance(arguments, dict):
                return []
            # A lone surrogate raises here, and not once the reply is encoded.
            calls.append(ToolCall(name, _as_written(text, arguments).encode().decode()))
            name.encode()
        return calls
    return []


def for_template(call: Any) -> dict[str, Any]:
    """A call from a conversation's history, with its arguments as an object where they are one."""
    name, arguments = _parts(call)
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}


def _parts(call: Any) -> tuple[str, Any]:
    if isinstance(call, Mapping) and isinstance(inner := call.get("function"), Mapping):
        call = inner if "name" in inner else call
    if not (isinstance(call, Mapping) and isinstance(call.get("name"), str)):
        raise ValueError("a tool call has no name")
    # A tool may have an argument of its own named `args`.
    keys = [k for k in _ARGUMENTS if k in call and (k != "args" or isinstance(call[k], Mapping))]
    if not (key := max(keys, key=lambda each: bool(call[each]), default=None)):
        flat = {key: value for key, value in call.items() if key != "name"}
        is_wrapped = call.get("type") in ("function", "tool_use")
        flat = {k: v for k, v in flat.items() if k not in _ENVELOPE} if is_wrapped else flat
        return call["name"], flat.get("input", flat) if is_wrapped else flat
    others = {k: v for k, v in call.items() if k not in (key, *_ENVELOPE) and v is not None}
    others = {k: v for k, v in others.items() if v or k not in keys}
    others.pop("parsed_arguments", None)  # The openai SDK's copy of them.
    arguments = call[key]
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(arguments, str) and arguments.strip():  # Some encode them twice.
            arguments = json.loads(arguments, strict=False)
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        arguments = {}
    if not isinstance(arguments, Mapping):
        return call["name"], call[key]
    return call["name"], {**others, **arguments}


def _as_written(text: str, arguments: dict[str, Any]) -> str:
    """The model's own spelling where it serves, so that no number is rounded."""
    with contextlib.suppress(ValueError):
        for raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).values():
            if json.loads(bytes(raw)) == arguments:
                return bytes(raw).decode()
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False)
