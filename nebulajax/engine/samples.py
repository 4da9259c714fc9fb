"""One output of one prompt, and how its tokens become deltas of text and logprobs."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import msgspec

from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.image_prompts import PlacedImage
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.outputs import Delta, Logprob, Logprobs
from nebulajax.protocol.messages import Scored
from nebulajax.sched.interface import Emit, Submit
from nebulajax.text.detokenizer import Detokenizer

Deliver = Callable[[Emit | Exception], None]

_AT_STOP_STRING = "stop string"  # `delta_for` finds the same one, and calls it `stop`.
_NO_SCORES = "The first sample failed before it had scored the prompt."


@dataclasses.dataclass(slots=True)
class PromptScores:
    """The scores of a prompt's tokens. Its first sample computes them, and all share them."""

    scored: list[Scored] | None = None
    _logprobs: list[Logprobs | None] | None = None

    def logprobs(self, prompt: list[int], model: Checkpoint) -> list[Logprobs | None] | None:
        """The scores as users get them. That takes a while, so not on the engine's thread."""
        if self._logprobs is None and self.scored is not None:
            pairs = zip(prompt[1:], self.scored, strict=True)
            following = [_logprobs(token, scored, model) for token, scored in pairs]
            self._logprobs = [None, *following]  # Nothing predicts the first token.
        return self._logprobs


@dataclasses.dataclass(slots=True, kw_only=True)
class Sample:
    """One output of one prompt. The scheduler sees it as a request."""

    submit: Submit
    prompt_index: int
    index: int  # Among the samples of its prompt.
    model: Checkpoint
    detokenizer: Detokenizer | None  # For the caller's thread, unless it wants no text.
    stop_detector: Detokenizer | None  # For the engine's thread, if there are stop strings.
    deliver: Deliver
    timeout_s: float | None
    stop_token_ids: Sequence[int] = ()  # The caller's own, without the model's.
    keeps_stop_token: bool = False  # In the text.
    submitted_s: float = dataclasses.field(default_factory=time.monotonic)
    prompt_scores: PromptScores | None = None
    adapter: KeptAdapter | None = None
    images: Sequence[PlacedImage] = ()
    weight_version: int = 0  # It is settled when the scheduler gets it.

    @property
    def request(self) -> int:
        """The scheduler's id for it."""
        return self.submit.request

    def end_at_stop_string(self, emit: Emit) -> Emit:
        """Marks `emit` as the last if its tokens complete a stop string.

        This runs on the engine's thread, so the request ends at once, however slow its caller is.
        """
        assert self.stop_detector
        if emit.finish_reason == "stop":
            return emit
        for token in emit.tokens:
            self.stop_detector.push(token)
            if self.stop_detector.stopped:
                return msgspec.structs.replace(emit, finish_reason=_AT_STOP_STRING)
        return emit

    def delta_for(self, emit: Emit) -> Delta:
        """Turns the next tokens into a delta, cut short where a stop string ends."""
        if self.prompt_scores and self.prompt_scores.scored is None:
            emit = self._take_prompt_scores(emit, self.prompt_scores)
        token_texts = self._detokenize(emit)
        tokens = emit.tokens[: len(token_texts)]
        text = "".join(token_texts) if tokens else self._held_text(emit)

        finish_reason = emit.finish_reason
        stop_reason: str | int | None = None
        if self.detokenizer and self.detokenizer.stopped:
            finish_reason = "stop"
            stop_reason = self.detokenizer.stopped
        elif finish_reason == "stop" and tokens[-1] in self.stop_token_ids:
            stop_reason = tokens[-1]

        logprobs = None
        logit_options = self.submit.sampling.logit_options
        if logit_options and logit_options.logprobs is not None:
            pairs = zip(tokens, emit.scored, strict=False)
            logprobs = [_logprobs(token, scored, self.model) for token, scored in pairs]
        accepted = min(emit.accepted, len(tokens))
        return Delta(
            prompt_index=self.prompt_index,
            index=self.index,
            text=text,
            token_ids=tokens,
            finish_reason=finish_reason,
            num_cached_tokens=emit.cached_tokens,
            num_reasoning_tokens=self.detokenizer.reasoning_tokens if self.detokenizer else 0,
            num_accepted_tokens=accepted,
            num_rejected_tokens=emit.proposed - accepted,
            proposers=emit.proposers[: len(tokens)],
            token_texts=token_texts,
            weight_version=self.weight_version,
            queued_s=emit.queued_ns / 1e9,
            logprobs=logprobs,
            error=emit.error,
            stop_reason=stop_reason,
        )

    def _take_prompt_scores(self, emit: Emit, scores: PromptScores) -> Emit:
        """Keeps the scores that come with the first sample's first tokens, or else fails."""
        has_all_scores = len(emit.prompt_scored) == len(self.submit.prompt) - 1
        if self.index == 0 and has_all_scores:
            scores.scored = emit.prompt_scored
        elif not emit.error:
            return Emit(emit.request, [], "error", error=_NO_SCORES)
        return emit

    def _detokenize(self, emit: Emit) -> list[str]:
        """The text of each token, up to the end of any stop string."""
        if not self.detokenizer:
            return [""] * len(emit.tokens)
        hides_last = emit.finish_reason == "stop" and not self.keeps_stop_token
        texts = []
        for token in emit.tokens[:-1] if hides_last else emit.tokens:
            texts.append(self.detokenizer.push(token))
            if self.detokenizer.stopped:
                return texts
        if hides_last:
            texts.append("")
        if texts:
            texts[-1] += self._held_text(emit)
        return texts

    def _held_text(self, emit: Emit) -> str:
        """What was held back, once the output has ended."""
        return self.detokenizer.finish() if self.detokenizer and emit.finish_reason else ""


def _logprobs(token: int, scored: Scored, model: Checkpoint) -> Logprobs:
    """The entries for one position: the token itself, and then the likeliest."""

    def entry(token_id: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, model.token_bytes(token_id).decode(errors="replace"))

    entries = {token: entry(token, scored.logprob, scored.rank)}
    likeliest = zip(scored.top_ids, scored.top_logprobs, strict=True)
    for rank, (token_id, logprob) in enumerate(likeliest, 1):
        entries[token_id] = entry(token_id, logprob, rank)
    return entries
