"""The settings that a row of a file brings, over those of the command."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from nebulajax.engine import fields
from nebulajax.engine.fields import Json, OutputFields, Templated, convert
from nebulajax.errors import RequestError
from nebulajax.params import SamplingParams

SYSTEM_NAMES = ("system", "system_prompt", "system_message")

_FOR_THE_SERVER = {"tool_choice", "top_logprobs"}
_FOR_THE_TEMPLATE = set(Templated.__struct_fields__) - {"messages"}
_TEXT = {"stop", "cache_salt", "reasoning_effort", *fields.STRUCTURES} - {"guided_choice"}
_TEXT |= {*SYSTEM_NAMES}
_LOOSE_FRACTION = re.compile(r"[+-]?\d*[.,]\d+", re.ASCII)  # As in `0,7` and `.7`.
_MAY_BE_THOUSANDS = {
    "max_tokens",
    "max_completion_tokens",
    "n_predict",
    "min_tokens",
    "top_k",
    "seed",
}
_MAY_BE_THOUSANDS |= {"truncate_prompt_tokens", "timeout_s"}
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # A thousand here, and one there.

# A plain word that we would only refuse, such as `priority`, is more likely the user's own.
SETTING_NAMES = {*OutputFields.__struct_fields__, "logprobs", *fields.ALIASES, *_FOR_THE_TEMPLATE}
SETTING_NAMES |= (
    {name for name in fields.LACKING if "_" in name} | _FOR_THE_SERVER | {*SYSTEM_NAMES}
)


class _RowFields(OutputFields, kw_only=True):
    logprobs: int | None = None


def setting_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def split_columns(columns: Mapping[str, Any]) -> tuple[Json, Json]:
    """Into settings and the rest. A table has text for every kind of value."""
    settings = {}
    rest = {}
    for column, value in columns.items():
        if (name := setting_name(column)) not in SETTING_NAMES:
            rest[column] = value
        elif value not in (None, ""):
            settings[name] = _from_text(name, value) if isinstance(value, str) else value
    return settings, rest


def _from_text(name: str, text: str) -> Any:
    if _is_ambiguous(name, text):
        return text
    if name not in _TEXT and _LOOSE_FRACTION.fullmatch(text):
        return float(text.replace(",", "."))
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text.lower() if text.isalpha() else text)  # Excel writes TRUE.
        if name not in _TEXT or (name == "stop" and isinstance(value, list)):
            return value
    return text


def _is_ambiguous(name: str, value: Any) -> bool:
    is_grouped = isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value)
    return bool(is_grouped) and name in _MAY_BE_THOUSANDS


def system_prompt_of(settings: Json) -> str | None:
    given = [settings[name] for name in SYSTEM_NAMES if name in settings]
    if given[1:] or not all(isinstance(text, str) for text in given):
        raise RequestError("A row takes one system prompt, as text.")
    return given[0] if given else None


def apply_settings(given: Json, params: SamplingParams) -> tuple[SamplingParams, Templated | None]:
    """The row's params, and what it has for the chat template."""
    if refused := sorted(given.keys() & _FOR_THE_SERVER):
        raise RequestError(f"{refused[0]} is not implemented for files; leave it out.")
    for name, value in given.items():
        if _is_ambiguous(name, value):
            raise RequestError(
                f"{name} is {value}, which may be thousands or not; write digits alone."
            )
    settings = fields.settle_fields(given)
    row = convert(settings, _RowFields)
    own = row.sampling_params(logprobs=row.logprobs)
    names = settings.keys() & vars(own).keys()
    names |= {"max_tokens"} if "max_completion_tokens" in settings else set()
    names |= {"structured_outputs"} if own.structured_outputs or row.response_format else set()
    params = dataclasses.replace(params, **{name: getattr(own, name) for name in names})
    return params, convert(settings, Templated) if settings.keys() & _FOR_THE_TEMPLATE else None
