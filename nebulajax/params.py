"""A request's options, by vLLM's names."""

import dataclasses
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from nebulajax.errors import RequestError

MAX_SAMPLES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_SALT_LENGTH = 1024
MAX_BAD_WORDS = 256

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (numbers.Integral, 1, 2**63 - 1),
    "min_tokens": (numbers.Integral, 0, 2**63 - 1),
    "temperature": (numbers.Real, 0, 1_000_000),
    "top_p": (numbers.Real, 0, 1),
    "top_k": (numbers.Integral, -1, 2**63 - 1),
    "min_p": (numbers.Real, 0, 1),
    "presence_penalty": (numbers.Real, -2, 2),
    "frequency_penalty": (numbers.Real, -2, 2),
    "repetition_penalty": (numbers.Real, 0.001, 1000),
    "seed": (numbers.Integral, -(2**63), 2**64 - 1),
    "n": (numbers.Integral, 1, MAX_SAMPLES),
    "logprobs": (numbers.Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (numbers.Integral, 0, MAX_LOGPROBS),
    "timeout_s": (numbers.Real, 0.001, 10_000_000),
    "truncate_prompt_tokens": (numbers.Integral, -1, 2**63 - 1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the output must be. Give exactly one.

    Attributes:
      json: A JSON schema, as a mapping or as text.
      json_object: Any JSON object.
      regex: A regular expression that the whole output matches.
      choice: One of these strings.
      grammar: A grammar in GBNF, or in llguidance's dialect of Lark.
    """

    json: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None and value is not False]
        choice = self.choice if self.choice is not None else [""]
        if not (
            len(given) == 1
            and isinstance(self.json, Mapping | str | None)
            and all(isinstance(each, str | None) for each in (self.regex, self.grammar))
            and isinstance(choice, list | tuple)
            and choice
            and all(isinstance(each, str) for each in choice)
        ):
            raise RequestError(
                "structured_outputs needs exactly one of json (a schema), json_object, regex, "
                "choice (a list of strings) and grammar.",
                "structured_outputs",
            )


@dataclasses.dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to sample one prompt. "The model's" is its `generation_config.json`.

    A call takes a copy, and checks it then. So it may be assigned to at any time.

    Attributes:
      max_tokens: The most to generate. None, or more than fits, means the rest of the context.
      min_tokens: No stop of any kind comes before this many.
      temperature: 0 is greedy. None takes the model's, or else 1.
      top_p: Keeps the likeliest tokens up to this probability. None takes the model's, or else 1.
      top_k: Keeps this many tokens; 0 and -1 keep all. None takes the model's, or else all.
      min_p: Keeps those with this share of the best's probability. None takes the model's, or 0.
      presence_penalty: Taken from the logit of each token that is in the output so far.
      frequency_penalty: The same, for each time that it is there.
      repetition_penalty: Shrinks the logits of the prompt's and the output's tokens by this factor.
        None takes the model's, or else 1.
      logit_bias: Added to these token ids' logits.
      bad_words: Never output with their usual tokens, whether or not a space comes before.
      allowed_token_ids: The only tokens to choose from.
      seed: Fixes the output, whatever the draft, depth or batch. None or -1 draws a fresh one.
      stop: Strings that end the output, and are left out of its text. A chat's reasoning is exempt.
      stop_token_ids: Tokens that end the output, as EOS does.
      include_stop_str_in_output: Keeps the stop string, or the stop token's text, in the text.
      ignore_eos: Goes on after EOS.
      skip_special_tokens: Leaves special tokens out of the text.
      n: How many independent samples to return.
      logprobs: Reports each output token's log-probability, and this many of the likeliest.
      prompt_logprobs: The same for the prompt.
      structured_outputs: A form that the output must take.
      timeout_s: The most seconds to spend, waiting included. It then ends with what it has.
      cache_salt: Only requests with the same one share the prefix cache.
      prediction: Text that the output is expected to be much like. It changes only the speed.
      truncate_prompt_tokens: Keeps just so many of the prompt's last tokens; -1 as many as fit.
      detokenize: With False, an output has only its token ids, and no text.
    """

    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    timeout_s: float | None = None
    cache_salt: str | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    prediction: str | None = None

    def __new__(cls, *values: Any, **options: Any) -> Self:
        for name in sorted(options):
            cls._check_name(name)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_name(name)
        super().__setattr__(name, value)

    @classmethod
    def _check_name(cls, name: str) -> None:
        if name not in (known := cls.__dataclass_fields__):
            raise RequestError(f"Unknown sampling option {name!r}; use {', '.join(known)}.", name)

    def clone(self) -> Self:
        """A copy that later changes do not reach, even to a list. It is checked again."""
        copies: Any = {n: e.copy() for n, e in vars(self).items() if isinstance(e, list | dict)}
        return dataclasses.replace(self, **copies)

    def __post_init__(self) -> None:
        self.seed = _seed_of(self.seed)
        for name in (*_RANGES, "stop_token_ids", "allowed_token_ids"):
            setattr(self, name, without_arrays(getattr(self, name)))
        if self.truncate_prompt_tokens == 0:
            message = "truncate_prompt_tokens must be 1 or more, or -1."
            raise RequestError(message, "truncate_prompt_tokens")
        if self.stop and not self.detokenize:
            raise RequestError("Stop strings need text; leave detokenize on.", "stop")
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if kind is numbers.Integral and isinstance(value, float) and value.is_integer():
                object.__setattr__(self, name, value := int(value))
            may_be_none = name == "max_tokens" or getattr(SamplingParams, name) is None
            if not (may_be_none if value is None else _is(value, kind) and low <= value <= high):
                what = "a whole number" if kind is numbers.Integral else "a number"
                span = f"from {low} up" if high == 2**63 - 1 else f"from {low} to {high}"
                raise RequestError(f"{name} must be {what} {span}, not {value!r:.40}.", name)
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens is above max_tokens; lower it.", "min_tokens")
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
        if not (self.logit_bias is None or _is_bias(self.logit_bias)):
            raise RequestError(
                f"logit_bias must map up to {MAX_BIASES} token ids to numbers from -100 to 100.",
                "logit_bias",
            )
        words = self.bad_words or []
        allowed = self.allowed_token_ids
        is_list = isinstance(words, list | tuple) and len(words) <= MAX_BAD_WORDS
        if not is_list or not all(
            _is(e, str) and e.strip() and len(e) <= MAX_STOP_LENGTH for e in words
        ):
            raise RequestError(
                f"bad_words must be up to {MAX_BAD_WORDS} strings of 1 to {MAX_STOP_LENGTH} "
                "characters.",
                "bad_words",
            )
        if allowed is not None and not (isinstance(allowed, Sequence) and allowed):
            raise RequestError("allowed_token_ids must list some token ids.", "allowed_token_ids")
        if allowed and self.structured_outputs:
            raise RequestError(
                "allowed_token_ids cannot go with a structured output.", "allowed_token_ids"
            )
        salt = self.cache_salt
        if not (salt is None or (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH)):
            raise RequestError(
                f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH} characters.", "cache_salt"
            )
        if not isinstance(self.prediction, str | None):
            raise RequestError("prediction must be a string.", "prediction")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError(
                "structured_outputs must be a StructuredOutputsParams.", "structured_outputs"
            )

    @property
    def stop_strings(self) -> Sequence[str]:
        """`stop` as a list."""
        return [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """For `embed` and `score`.

    Attributes:
      dimensions: Keeps only so many first values. It suits models that were trained for it.
      normalize: Whether an embedding has length 1. By default it is as the model declares.
      truncate_prompt_tokens: Cuts off what a text has beyond so many tokens, or with -1 beyond the
        model's limit. Without it, a text that is too long is refused.
    """

    dimensions: int | None = None
    normalize: bool | None = None
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, others in (("dimensions", [None]), ("truncate_prompt_tokens", [None, -1])):
            value = getattr(self, name)
            if value not in others and not (_is(value, numbers.Integral) and value > 0):
                raise RequestError(
                    f"{name} must be a whole number above 0, not {value!r:.40}.", name
                )


def without_arrays(value: Any) -> Any:
    """Arrays of JAX, NumPy or PyTorch become Python's numbers and lists, in a list too."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "tolist"):
        return [without_arrays(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _seed_of(seed: Any) -> Any:
    """One of JAX's random keys becomes the number that it holds."""
    if str(getattr(seed, "dtype", "")).startswith("key<"):
        seed = sys.modules["jax"].random.key_data(seed)  # The caller has loaded it.
    if getattr(seed, "shape", None) == (2,) and str(seed.dtype) == "uint32":
        high, low = seed.tolist()
        return high << 32 | low
    return seed


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _is_list(values: Any, kind: type) -> bool:
    is_short = isinstance(values, Sequence) and len(values) <= MAX_STOPS
    return is_short and all(_is(value, kind) for value in values)


def _is_bias(biases: Any) -> bool:
    return (
        isinstance(biases, Mapping)
        and len(biases) <= MAX_BIASES
        and all(_is(token, numbers.Integral) for token in biases)
        and all(_is(bias, numbers.Real) and -100 <= bias <= 100 for bias in biases.values())
    )
