"""Turns each sample of a prompt into work for the scheduler, and its tokens into deltas."""

import dataclasses
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Sequence

import msgspec

from nebulajax.engine.prompts import Checked
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.outputs import Delta, Logprob, Logprobs
from nebulajax.planning.plan import Plan
from nebulajax.protocol.messages import Extras, Sampling, Scored
from nebulajax.sched.interface import Emit, Origin, Submit
from nebulajax.text.detokenizer import Detokenizer

Deliver = Callable[[Emit | Exception], None]

_COLDEST = 1e-5  # Below this temperature, dividing by it could overflow, and sampling is greedy.

_AT_STOP_STRING = "stop string"  # `advance` finds the same one, and calls it `stop`.
_NO_SCORES = "The first sample failed before it had scored the prompt."

_request_ids = itertools.count()


@dataclasses.dataclass(slots=True)
class PromptScores:
    """The first sample's, which serve all the samples of its prompt."""

    scored: list[Scored] | None = None
    _spelled: list[Logprobs | None] | None = None

    def spell(self, prompt: list[int], model: Checkpoint) -> list[Logprobs | None] | None:
        """It takes a while, so it is not for the engine's thread."""
        if self._spelled is None and self.scored is not None:
            pairs = zip(prompt[1:], self.scored, strict=True)
            self._spelled = [None, *(_logprobs(*pair, model) for pair in pairs)]
        return self._spelled


@dataclasses.dataclass(slots=True, kw_only=True)
class Sample:
    """One output of one prompt. The scheduler sees it as a request."""

    submit: Submit
    prompt_index: int
    index: int
    model: Checkpoint
    text: Detokenizer | None  # The caller's, unless it wants no text.
    stop_watch: Detokenizer | None  # The engine's thread's, if there are stop strings.
    deliver: Deliver
    timeout_s: float | None
    stop_token_ids: Sequence[int] = ()  # The caller's own.
    keeps_stop_token: bool = False  # In the text.
    submitted_s: float = dataclasses.field(default_factory=time.monotonic)
    prompt_scores: PromptScores | None = None

    def cut_at_stop(self, emit: Emit) -> Emit:
        """So that the request ends at once, however far behind its caller is."""
        assert self.stop_watch
        for token in () if emit.finish_reason == "stop" else emit.tokens:
            self.stop_watch.push(token)
            if self.stop_watch.stopped:
                return msgspec.structs.replace(emit, finish_reason=_AT_STOP_STRING)
        return emit

    def advance(self, emit: Emit) -> Delta:
        """Cuts the tokens short where a stop string ends."""
        if (scores := self.prompt_scores) and scores.scored is None:
            if self.index == 0 and len(emit.prompt_scored) == len(self.submit.prompt) - 1:
                scores.scored = emit.prompt_scored
            elif not emit.error:
                emit = Emit(emit.request, [], "error", error=_NO_SCORES)
        reason = emit.finish_reason
        tokens, text = self._spell(emit)
        stop_string = self.text.stopped if self.text else ""
        stop_token = tokens[-1] if reason == "stop" and tokens[-1] in self.stop_token_ids else None
        extras, logprobs = self.submit.sampling.extras, None
        if extras and extras.logprobs is not None:
            pairs = zip(tokens, emit.scored, strict=False)
            logprobs = [_logprobs(*pair, self.model) for pair in pairs]
        return Delta(
            prompt_index=self.prompt_index,
            index=self.index,
            text=text,
            token_ids=tokens,
            finish_reason="stop" if stop_string else reason,
            num_cached_tokens=emit.cached_tokens,
            num_reasoning_tokens=self.text.reasoning_tokens if self.text else 0,
            queued_s=emit.queued_ns / 1e9,
            logprobs=logprobs,
            error=emit.error,
            stop_reason=stop_string or stop_token,
        )

    def _spell(self, emit: Emit) -> tuple[list[int], str]:
        """Its tokens up to the end of any stop string, and their text."""
        tokens, text = emit.tokens, ""
        if not self.text:
            return tokens, text
        ends_silently = emit.finish_reason == "stop" and not self.keeps_stop_token
        for count, token in enumerate(tokens[:-1] if ends_silently else tokens, 1):
            text += self.text.push(token)
            if self.text.stopped:
                return tokens[:count], text
        return tokens, text + self.text.finish() if emit.finish_reason else text


def _logprobs(token: int, scored: Scored, model: Checkpoint) -> Logprobs:
    entries = {token: (scored.logprob, scored.rank)}
    for rank, pair in enumerate(zip(scored.top_ids, scored.top_logprobs, strict=True), 1):
        entries[pair[0]] = (pair[1], rank)
    return {
        each: Logprob(*entry, model.token_bytes(each).decode(errors="replace"))
        for each, entry in entries.items()
    }


def make_samples(
    prompts: Sequence[Checked], plan: Plan, deliver: Deliver, client: str, tenant: str
) -> list[Sample]:
    model, context, samples, call = plan.target, plan.context, [], next(_request_ids)
    for prompt_index, checked in enumerate(prompts):
        prompt, params = checked.token_ids, checked.params
        most_tokens = min(model.sampling_defaults.get("max_tokens", context), context - len(prompt))
        max_tokens = int(min(params.max_tokens or context, most_tokens))
        # Nothing may follow the end of a grammar.
        eos = (
            frozenset() if params.ignore_eos and not checked.grammar.whole else model.eos_token_ids
        )
        stops = eos.union(map(int, params.stop_token_ids or ()))
        requests = [next(_request_ids) for _ in range(params.n)]
        scores = None if params.prompt_logprobs is None else PromptScores()
        is_led = params.n > 1 and (scores or len(prompt) > PAGE_TOKENS)
        salt = f"{tenant}\0{params.cache_salt or ''}".encode(errors="surrogatepass")
        origin = Origin(client, call, salt, requests[0] if is_led else None)
        detokenizer = functools.partial(
            Detokenizer, model.tokenizer, prompt, params, is_chat=checked.is_chat
        )
        for index, request in enumerate(requests):
            digest = hashlib.blake2b(f"{checked.seed} {index}".encode(), digest_size=8).digest()
            sampling = msgspec.structs.replace(
                _sampling(checked, model, int.from_bytes(digest, "little")),
                extras=_extras(checked, model, request, stops, is_first=index == 0),
            )
            samples.append(
                Sample(
                    submit=Submit(request, prompt, max_tokens, sampling, stops, origin=origin),
                    prompt_index=prompt_index,
                    index=index,
                    model=model,
                    text=detokenizer() if params.detokenize else None,
                    stop_watch=detokenizer() if params.stop_strings else None,
                    prompt_scores=scores,
                    deliver=deliver,
                    timeout_s=params.timeout_s,
                    stop_token_ids=params.stop_token_ids or (),
                    keeps_stop_token=params.include_stop_str_in_output,
                )
            )
    return samples


def _setting(checked: Checked, model: Checkpoint, name: str, default: float) -> float:
    value = getattr(checked.params, name)
    return float(model.sampling_defaults.get(name, default) if value is None else value)


def _sampling(checked: Checked, model: Checkpoint, key: int) -> Sampling:
    temperature = _setting(checked, model, "temperature", 1)
    top_k = int(_setting(checked, model, "top_k", 0))
    if temperature < _COLDEST:
        return Sampling()
    return Sampling(
        temperature=temperature,
        top_k=top_k if 0 < top_k < model.weights.spec.vocab_size else 0,
        top_p=_setting(checked, model, "top_p", 1),
        min_p=_setting(checked, model, "min_p", 0),
        key=key,
    )


def _extras(
    checked: Checked, model: Checkpoint, request: int, stops: frozenset[int], *, is_first: bool
) -> Extras | None:
    """None if nothing is asked that the job's own program cannot do."""
    params, bans = checked.params, checked.params.min_tokens > 0 and bool(stops)
    scores = params.prompt_logprobs if is_first else None
    neutral = Extras(request=request, prompt_length=len(checked.token_ids))
    extras = msgspec.structs.replace(
        neutral,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=_setting(checked, model, "repetition_penalty", 1),
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        min_tokens=int(params.min_tokens) if bans else 0,
        stop_token_ids=sorted(stops) if bans else [],
        grammar=checked.grammar.whole,
        answer_grammar=checked.grammar.answer_only,
        bad_words=list(checked.bad_words),
        allowed=checked.allowed,
        logprobs=None if params.logprobs is None else int(params.logprobs),
        prompt_logprobs=None if scores is None else int(scores),
    )
    return None if extras == neutral else extras
