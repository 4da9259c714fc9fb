"""A request's options, by vLLM's names."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Self

from nebulajax.errors import RequestError

MAX_SAMPLES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (numbers.Integral, 1, 2**63 - 1),
    "temperature": (numbers.Real, 0, 1_000_000),
    "top_p": (numbers.Real, 0, 1),
    "top_k": (numbers.Integral, -1, 2**63 - 1),
    "seed": (numbers.Integral, -(2**63), 2**64 - 1),
    "n": (numbers.Integral, 1, MAX_SAMPLES),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one prompt.

    Attributes:
      max_tokens: The most to generate. None, or more than fits, means the rest of the context.
      temperature: 0 is greedy. None takes the model's `generation_config.json`, or else 1.
      top_p: Keeps the likeliest tokens up to this probability. None takes the model's, or else 1.
      top_k: Keeps this many tokens; 0 and -1 keep all. None takes the model's, or else all.
      seed: Fixes the output, whatever the draft, depth or batch. None draws a fresh one.
      stop: Strings that end the output, and are left out of its text.
      stop_token_ids: Tokens that end the output, as EOS does.
      ignore_eos: Goes on after EOS.
      n: How many independent samples to return.
    """

    max_tokens: int | None = 16
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    n: int = 1

    def __new__(cls, *values: Any, **options: Any) -> Self:
        known = cls.__dataclass_fields__
        if unknown := sorted(options.keys() - known.keys()):
            raise RequestError(
                f"Unknown sampling option {unknown[0]!r}; use {', '.join(known)}.", unknown[0]
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name != "n":
                continue
            if not _is(value, kind) or not low <= value <= high:
                what = "a whole number" if kind is numbers.Integral else "a number"
                span = f"from {low} up" if high == 2**63 - 1 else f"from {low} to {high}"
                raise RequestError(f"{name} must be {what} {span}, not {value!r:.40}.", name)
        if not _is_list(self.stop_strings, str) or not all(
            0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings
        ):
            raise RequestError(
                f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters.",
                "stop",
            )
        if not (self.stop_token_ids is None or _is_list(self.stop_token_ids, numbers.Integral)):
            raise RequestError(
                f"stop_token_ids must be a list of up to {MAX_STOPS} token ids.", "stop_token_ids"
            )

    @property
    def stop_strings(self) -> Sequence[str]:
        """`stop` as a list."""
        return [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or ()


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_list(values: Any, kind: type) -> bool:
    is_short = isinstance(values, Sequence) and len(values) <= MAX_STOPS
    return is_short and all(_is(value, kind) for value in values)
