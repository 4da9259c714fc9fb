"""Each route's body, and decoding one within bounds."""

import codecs
import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from nebulajax.engine.fields import Json, OutputFields, settle_fields
from nebulajax.errors import RequestError
from nebulajax.params import SamplingParams

MAX_CHOICES = 1024
MAX_NESTING = 64
MAX_PIECES = 1 << 19  # Strings, lists and objects, each of which takes some 100 bytes decoded.
MAX_VALUES = 1 << 21

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_LONE_SURROGATE = re.compile(
    rb"\\ud[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..)\\ud[c-f]..|\xed[\xa0-\xbf]", re.IGNORECASE
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class TextPart(msgspec.Struct):
    text: str


class Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class GenerationBody(OutputFields, kw_only=True):
    prediction: Prediction | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    echo: bool = False
    request_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_proposers: bool = False

    def __post_init__(self) -> None:
        if self.return_proposers and not self.stream:
            raise ValueError("The field `return_proposers` needs stream to be true")
        if self.prompt_logprobs is not None and self.stream:
            raise ValueError("The field `prompt_logprobs` cannot be streamed; use echo")

    def sampling_params(self, **changes: Any) -> SamplingParams:
        prediction = self.prediction.text if self.prediction else None
        return super().sampling_params(prediction=prediction, **changes)


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int | None = 16
    logprobs: int | bool | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompt:
            raise ValueError("The prompt is empty; send at least one token")
        if len(self.prompts) * max(self.n, 1) > MAX_CHOICES:
            raise ValueError(f"Prompts times n is above {MAX_CHOICES}; send several requests")
        if isinstance(self.logprobs, bool):
            self.logprobs = 0 if self.logprobs else None

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, list) and not isinstance(self.prompt[0], int):
            return self.prompt
        return [self.prompt]


class ChatBody(GenerationBody, kw_only=True):
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.echo:
            raise ValueError("echo is not implemented for chat; use completions")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")


class TokenizeBody(msgspec.Struct, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class WorkerBody(msgspec.Struct):
    role: Literal["draft", "target"]


class DetokenizeBody(msgspec.Struct):
    tokens: Annotated[list[int], msgspec.Meta(max_length=1 << 20)]


def decode_fields(raw: bytes) -> Json:
    return settle_fields(decode_object(raw))


def decode_object(raw: bytes) -> Json:
    raw = raw.removeprefix(codecs.BOM_UTF8)
    _check_size(raw)
    try:
        return msgspec.json.decode(raw, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError) as error:
        if _LONE_SURROGATE.search(raw.replace(b"\\\\", b"__")):
            raise RequestError(
                "The body has a lone surrogate, as text that is cut inside an emoji does; send "
                "valid Unicode."
            ) from None
        raise RequestError(f"The body must be a JSON object: {error}.") from None


def _check_size(raw: bytes) -> None:
    """Before it is decoded, which could take forty times its bytes."""
    if raw.count(b"[") + raw.count(b"{") <= MAX_NESTING and len(raw) <= MAX_PIECES:
        return
    too_many = RequestError(
        f"The body has more than {MAX_PIECES} strings, lists and objects, or more than "
        f"{MAX_VALUES} values; split it."
    )
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in raw else raw
    if (strings := unescaped.count(b'"') // 2) > MAX_PIECES:
        raise too_many
    outside = b"".join(unescaped.split(b'"')[::2])
    brackets = np.frombuffer(outside.translate(None, _NOT_BRACKETS), np.uint8)
    if strings + len(brackets) // 2 > MAX_PIECES or outside.count(b",") > MAX_VALUES:
        raise too_many
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.cumsum(2 * opens.view(np.int8) - 1, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise RequestError(f"The body's JSON is nested more than {MAX_NESTING} deep.")
