"""Request bodies. Null means the default, and fields that we do not know are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from nebulajax.errors import RequestError
from nebulajax.params import MAX_BIASES, SamplingParams, StructuredOutputsParams

MAX_CHOICES = 1024
MAX_NESTING = 64
MAX_MESSAGES = 4096

Json = dict[str, Any]

# Features that clients know and we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str | None = None


class GenerationBody(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    n: int = 1
    echo: bool = False
    prompt_logprobs: int | None = None
    timeout_s: float | None = None
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: Json = {}
    guided_json: Json | str | None = None  # vLLM's earlier names for it.
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def sampling_params(self, **changes: Any) -> SamplingParams:
        fields = SamplingParams.__dataclass_fields__.keys() - {"logprobs"}
        given = {name: getattr(self, name) for name in fields}
        if self.prompt_logprobs is not None and self.stream:
            raise RequestError("prompt_logprobs cannot be streamed; use echo.", "prompt_logprobs")
        if len(self.logit_bias) > MAX_BIASES or not all(
            re.fullmatch("[0-9]{1,9}", token) for token in self.logit_bias
        ):
            raise RequestError(f"logit_bias takes up to {MAX_BIASES} token ids.", "logit_bias")
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        given |= {"max_tokens": self.token_limit, "structured_outputs": self._structure()}
        return SamplingParams(**given | changes)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _structure(self) -> StructuredOutputsParams | None:
        asked = [(name, self.structured_outputs.get(name)) for name in _STRUCTURES]
        asked += [(name, getattr(self, f"guided_{name}", None)) for name in _STRUCTURES]
        if (form := self.response_format) and form.type == "json_object":
            asked.append(("json_object", True))
        elif form and form.type == "json_schema":
            if form.json_schema is None or form.json_schema.schema is None:
                raise RequestError("response_format lacks json_schema.schema.", "response_format")
            asked.append(("json", form.json_schema.schema))
        asked = [(name, value) for name, value in asked if value is not None and value is not False]
        if len(asked) > 1:
            raise RequestError("Ask for one form of structured output.", "response_format")
        is_asked = asked or any(self.structured_outputs.values())
        return StructuredOutputsParams(**dict(asked)) if is_asked else None


_STRUCTURES = tuple(StructuredOutputsParams.__dataclass_fields__)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int | None = 16
    logprobs: int | bool | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ValueError("The prompt is empty; send at least one token")
        if len(self.prompts) * max(self.n, 1) > MAX_CHOICES:
            raise ValueError(f"Prompts times n is above {MAX_CHOICES}; send several requests")
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


class Templated(msgspec.Struct, kw_only=True):
    """What a chat template is given, in a chat's body or `/tokenize`'s."""

    messages: list[Json] | None = None
    tools: list[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        if len(self.messages or ()) > MAX_MESSAGES:
            raise ValueError(f"There are more than {MAX_MESSAGES} messages; drop the oldest")

    @property
    def variables(self) -> Json:
        own = {n: getattr(self, n) for n in ("add_generation_prompt", "continue_final_message")}
        return self.chat_template_kwargs | {name: on for name, on in own.items() if on is not None}


class ChatBody(GenerationBody, kw_only=True):
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        if self.echo:
            raise ValueError("echo is not implemented for chat; use completions")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class WorkerBody(msgspec.Struct):
    role: Literal["draft", "target"]


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], msgspec.Meta(max_length=1 << 20)]


StructT = TypeVar("StructT", bound=msgspec.Struct)


def decode_fields(raw: bytes) -> Json:
    try:
        fields = msgspec.json.decode(raw, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object: {error}.") from None
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING and _nesting(raw) > MAX_NESTING:
        raise RequestError(f"The body's JSON is nested more than {MAX_NESTING} deep.")
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & _NEUTRAL.keys()):
        if fields[name] not in _NEUTRAL[name]:
            raise RequestError(f"{name} is not implemented; leave it out.", name)
    return fields


def convert(fields: Json, kind: type[StructT]) -> StructT:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)|field `(\w+)", str(error))
        raise RequestError(f"{error!s:.300}.", place and (place[1] or place[2])) from None


def _nesting(valid_json: bytes) -> int:
    brackets = np.frombuffer(_STRING.sub(b"", valid_json).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opens.view(np.int8) - 1, dtype=np.int32).max())
