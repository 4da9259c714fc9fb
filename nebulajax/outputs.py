"""What generating, embedding and scoring return."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    """By default it is from before penalties, biases, masks and temperature."""

    logprob: float
    rank: int  # 1 for the likeliest.
    decoded_token: str


Logprobs = dict[int, Logprob]  # For one position: its own token's, and then the likeliest.


@dataclasses.dataclass(kw_only=True)
class CompletionOutput:
    """`token_ids` include a final EOS or the token that completed a stop; `text` does not."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # `stop`, `length`, `timeout` or `error`.
    logprobs: list[Logprobs] | None = None
    error: str | None = None  # Why this one could not go on.
    stop_reason: str | int | None = None  # Which of `stop` or `stop_token_ids` ended it.
    # The proposals that were verified for it. They vary from run to run, as the depth does.
    num_accepted_tokens: int = dataclasses.field(default=0, compare=False)
    num_rejected_tokens: int = dataclasses.field(default=0, compare=False)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.token_ids, self.logprobs, strict=True)
        return sum(own[token].logprob for token, own in pairs)


@dataclasses.dataclass(kw_only=True)
class RequestOutput:
    prompt: str | None  # None if it was given as token ids or as a conversation.
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # One for each of `SamplingParams.n`.
    num_cached_tokens: int = 0  # Of the prompt, which the prefix cache supplied.
    prompt_logprobs: list[Logprobs | None] | None = None  # The first token has none.
    # Counts an LLM's prompts from 0.
    request_id: str = dataclasses.field(default="", compare=False)
    finished: bool = True
    weight_version: int = 0  # How many updates of the weights came before it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of output `index` of prompt `prompt_index`. The last has a finish reason."""

    prompt_index: int
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    num_cached_tokens: int = 0  # As in `RequestOutput`, for this output.
    num_reasoning_tokens: int = 0  # Of a chat's output so far, tags included.
    num_accepted_tokens: int = 0  # These two are as in `CompletionOutput`, for this piece alone.
    num_rejected_tokens: int = 0
    # For each token: `draft`, `lookup`, or `target` if no proposal had it.
    proposers: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # What each token added to `text`.
    token_texts: list[str] = dataclasses.field(default_factory=list, compare=False)
    weight_version: int = 0  # As in `RequestOutput`.
    queued_s: float = 0.0  # How long it waited to be admitted.
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None  # On an output's first.
    error: str | None = None
    stop_reason: str | int | None = None


@dataclasses.dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclasses.dataclass(frozen=True)
class EmbeddingRequestOutput:
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]


@dataclasses.dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclasses.dataclass(frozen=True)
class ScoringRequestOutput:
    outputs: ScoringOutput
    prompt_token_ids: list[int]
