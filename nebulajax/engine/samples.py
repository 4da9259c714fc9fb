"""Turns each sample of a prompt into work for the scheduler, and its tokens into deltas."""

import dataclasses
import hashlib
import itertools
import secrets
import time
from collections.abc import Callable, Sequence

import msgspec

from nebulajax.engine.prompts import Checked
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.outputs import Delta, Logprob, Logprobs
from nebulajax.planning.plan import Plan
from nebulajax.protocol.messages import Extras, Sampling, Scored
from nebulajax.sched.interface import Emit, Submit
from nebulajax.text.detokenizer import Detokenizer

Deliver = Callable[[Delta | Exception], None]

_COLDEST = 1e-5  # Below this temperature, dividing by it could overflow, and sampling is greedy.

_request_ids = itertools.count()


@dataclasses.dataclass(slots=True, kw_only=True)
class Sample:
    """One output of one prompt. The scheduler sees it as a request."""

    submit: Submit
    prompt_index: int
    index: int
    model: Checkpoint
    text: Detokenizer
    deliver: Deliver
    timeout_s: float | None
    submitted_s: float = dataclasses.field(default_factory=time.monotonic)
    has_begun: bool = False

    def advance(self, emit: Emit) -> Delta:
        """Cuts the tokens short where a stop string ends."""
        tokens, reason, text = emit.tokens, emit.finish_reason, ""
        spoken = tokens[:-1] if reason == "stop" else tokens
        for count, token in enumerate(spoken, 1):
            text += self.text.push(token)
            if self.text.stopped:
                tokens = tokens[:count]
                break
        if reason:
            text += self.text.finish()
        extras, logprobs, prompt_logprobs = self.submit.sampling.extras, None, None
        if extras and extras.logprobs is not None:
            logprobs = list(map(self._logprobs, tokens, emit.scored))
        if extras and extras.prompt_logprobs is not None and not self.has_begun:
            scored = map(self._logprobs, self.submit.prompt[1:], emit.prompt_scored)
            prompt_logprobs = [None, *scored]
        self.has_begun = True
        return Delta(
            prompt_index=self.prompt_index,
            index=self.index,
            text=text,
            token_ids=tokens,
            finish_reason="stop" if self.text.stopped else reason,
            num_cached_tokens=emit.cached_tokens,
            queued_s=emit.queued_ns / 1e9,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            error=emit.error,
        )

    def _logprobs(self, token: int, scored: Scored) -> Logprobs:
        entries = {token: (scored.logprob, scored.rank)}
        for rank, pair in enumerate(zip(scored.top_ids, scored.top_logprobs, strict=True), 1):
            entries[pair[0]] = (pair[1], rank)
        return {
            each: Logprob(*entry, self.model.token_bytes(each).decode(errors="replace"))
            for each, entry in entries.items()
        }


def make_samples(prompts: Sequence[Checked], plan: Plan, deliver: Deliver) -> list[Sample]:
    model, context, samples = plan.target, plan.context, []
    for prompt_index, checked in enumerate(prompts):
        prompt, params = checked.token_ids, checked.params
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        max_tokens = min(int(params.max_tokens or context), context - len(prompt))
        # Nothing may follow the end of a grammar.
        eos = frozenset() if params.ignore_eos and not checked.grammar else model.eos_token_ids
        stops = eos.union(map(int, params.stop_token_ids or ()))
        for index in range(params.n):
            request = next(_request_ids)
            digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
            sampling = msgspec.structs.replace(
                _sampling(checked, model, int.from_bytes(digest, "little")),
                extras=_extras(checked, model, request, stops),
            )
            samples.append(
                Sample(
                    submit=Submit(request, prompt, max_tokens, sampling, stops),
                    prompt_index=prompt_index,
                    index=index,
                    model=model,
                    text=Detokenizer(model.tokenizer, prompt, params),
                    deliver=deliver,
                    timeout_s=params.timeout_s,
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
    checked: Checked, model: Checkpoint, request: int, stops: frozenset[int]
) -> Extras | None:
    """None if nothing is asked that the job's own program cannot do."""
    params, bans = checked.params, checked.params.min_tokens > 0 and bool(stops)
    neutral = Extras(request=request, prompt_length=len(checked.token_ids))
    extras = msgspec.structs.replace(
        neutral,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=_setting(checked, model, "repetition_penalty", 1),
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        min_tokens=int(params.min_tokens) if bans else 0,
        stop_token_ids=sorted(stops) if bans else [],
        grammar=checked.grammar,
        logprobs=None if params.logprobs is None else int(params.logprobs),
        prompt_logprobs=None if params.prompt_logprobs is None else int(params.prompt_logprobs),
    )
    return None if extras == neutral else extras
