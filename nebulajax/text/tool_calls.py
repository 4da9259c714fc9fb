"""Finds a call's name and arguments in any of the shapes that models write and clients send."""

import contextlib
import decimal
import json
from collections.abc import Mapping
from typing import Any

_ARGUMENTS = ("arguments", "parameters", "args")
_ENVELOPE = ("name", "id", "type", "index")


def split_call(call: Any, *, keeps_digits: bool = False) -> tuple[str, Any]:
    """Its name and arguments, which are a dict wherever they can be read as one.

    With `keeps_digits`, fractions in arguments that were sent as text become `Decimal`s.
    """
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        call = custom
    if isinstance(call, Mapping) and isinstance(inner := call.get("function"), Mapping):
        call = inner if "name" in inner else call
    if not (isinstance(call, Mapping) and isinstance(call.get("name"), str)):
        raise ValueError("a tool call has no name")
    # A tool may have an argument of its own named `args`.
    keys = [k for k in _ARGUMENTS if k in call and (k != "args" or isinstance(call[k], Mapping))]
    if not keys:
        return call["name"], _beside_the_name(call)
    key = max(keys, key=lambda name: bool(call[name]))
    arguments = _decoded(call[key], keeps_digits=keeps_digits)
    if not isinstance(arguments, Mapping):
        return call["name"], call[key]
    others = {
        name: value
        for name, value in call.items()
        if name not in (key, *_ENVELOPE, "parsed_arguments")  # The openai SDK's copy of them.
        and value is not None
        and (value or name not in keys)
    }
    return call["name"], {**others, **arguments}


def _beside_the_name(call: Mapping[str, Any]) -> Any:
    if call.get("type") not in ("function", "tool_use"):
        return {name: value for name, value in call.items() if name != "name"}
    arguments = {name: value for name, value in call.items() if name not in _ENVELOPE}
    return arguments.get("input", arguments)


def _decoded(arguments: Any, *, keeps_digits: bool) -> Any:
    parse_float = decimal.Decimal if keeps_digits else float
    with contextlib.suppress(ValueError, RecursionError, decimal.InvalidOperation):
        while isinstance(arguments, str) and arguments.strip():  # Some encode them twice.
            arguments = json.loads(arguments, strict=False, parse_float=parse_float)
    is_blank = arguments is None or (isinstance(arguments, str) and not arguments.strip())
    return {} if is_blank else arguments
