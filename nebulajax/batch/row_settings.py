"""The settings that a row of a file brings, over those of the command."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from nebulajax.engine import fields
from nebulajax.engine.fields import Json, OutputFields, Templated, convert
from nebulajax.errors import RequestError
from nebulajax.params import SamplingParams

_FOR_THE_SERVER = {"tool_choice", "top_logprobs"}
_FOR_THE_TEMPLATE = set(Templated.__struct_fields__) - {"messages"}
_TEXT = {"stop", "cache_salt", "reasoning_effort", *fields.STRUCTURES} - {"guided_choice"}

# A plain word that we would only refuse, such as `priority`, is more likely the user's own.
SETTING_NAMES = {*OutputFields.__struct_fields__, "logprobs", *fields.ALIASES, *_FOR_THE_TEMPLATE}
SETTING_NAMES |= {name for name in fields.LACKING if "_" in name} | _FOR_THE_SERVER


class _RowFields(OutputFields, kw_only=True):
    logprobs: int | None = None


def split_columns(columns: Mapping[str, Any]) -> tuple[Json, Json]:
    """Into settings and the rest. A table has text for every kind of value."""
    settings, rest = {}, {}
    for column, value in columns.items():
        if (name := "_".join(column.casefold().replace("-", " ").split())) not in SETTING_NAMES:
            rest[column] = value
        elif value not in (None, ""):
            settings[name] = _from_text(name, value) if isinstance(value, str) else value
    return settings, rest


def _from_text(name: str, text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text.isalpha() else text)  # Excel writes TRUE.
        if name not in _TEXT or (name == "stop" and isinstance(value, list)):
            return value
    return text


def apply_settings(given: Json, params: SamplingParams) -> tuple[SamplingParams, Templated | None]:
    """The row's params, and what it has for the chat template."""
    if refused := sorted(given.keys() & _FOR_THE_SERVER):
        raise RequestError(f"{refused[0]} is not implemented for files; leave it out.")
    settings = fields.settle_fields(given)
    row = convert(settings, _RowFields)
    own = row.sampling_params(logprobs=row.logprobs)
    names = settings.keys() & vars(own).keys()
    names |= {"max_tokens"} if "max_completion_tokens" in settings else set()
    names |= {"structured_outputs"} if own.structured_outputs or row.response_format else set()
    params = dataclasses.replace(params, **{name: getattr(own, name) for name in names})
    return params, convert(settings, Templated) if settings.keys() & _FOR_THE_TEMPLATE else None
