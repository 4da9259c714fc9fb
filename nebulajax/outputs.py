"""What generation returns."""

import dataclasses


@dataclasses.dataclass(kw_only=True)
class CompletionOutput:
    """`token_ids` include a final EOS or the token that completed a stop; `text` does not."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # `stop` or `length`.


@dataclasses.dataclass(kw_only=True)
class RequestOutput:
    prompt: str | None  # None if it was given as token ids or as a conversation.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # One for each of `SamplingParams.n`.
    num_cached_tokens: int = 0  # Of the prompt, which the prefix cache supplied.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of output `index` of prompt `prompt_index`. The last has a finish reason."""

    prompt_index: int
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    num_cached_tokens: int = 0  # As in `RequestOutput`, for this output.
