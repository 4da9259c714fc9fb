"""Request bodies. Null means the default, and fields that we do not know are ignored."""

from typing import Any, TypeVar

import msgspec

from nebulajax.errors import RequestError
from nebulajax.params import SamplingParams

MAX_CHOICES = 1024

# Features that clients know and we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    n: int = 1

    def sampling_params(self) -> SamplingParams:
        given = {name: getattr(self, name) for name in SamplingParams.__dataclass_fields__}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**given)


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int | None = 16

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ValueError("The prompt is empty; send at least one token")
        is_batch = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        if is_batch and len(self.prompt) * self.n > MAX_CHOICES:
            raise ValueError(f"Prompts times n is above {MAX_CHOICES}; send several requests")


class ChatBody(Body, kw_only=True):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] | None = None


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: bytes, kind: type[BodyT]) -> BodyT:
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object: {error}.") from None
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & _NEUTRAL.keys()):
        # `logprobs: 0` equals False, but asks for the chosen token's.
        asks_logprobs = name == "logprobs" and fields[name] is not False
        if asks_logprobs or fields[name] not in _NEUTRAL[name]:
            raise RequestError(f"{name} is not implemented; leave it out.", name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{error}.") from None
