"""A draft's acceptance and speed in the real engine, and whether one draft beats another."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from nebulajax.engine.llm import LLM
from nebulajax.params import SamplingParams
from nebulajax.text.progress import progress
from nebulajax.training.folder import HEAD_BLOCK, Fitted

_TIMED_PROMPTS = 4
_RESAMPLES = 4000


class Measured(NamedTuple):
    """For each prompt. A proposal is judged if all before it in its round were accepted."""

    accepted: Sequence[int]
    judged: Sequence[int]
    tokens_per_s: float


def measure(llm: LLM, prompts: Sequence[list[int]], params: SamplingParams, depth: int) -> Measured:
    """The engine must draft at this fixed depth, with no lookup, so that each delta is a round."""
    rounds = _round_lengths(llm, prompts, params)
    accepted, judged = zip(*(tally(own, depth) for own in rounds), strict=True)
    return Measured(accepted, judged, speed(llm, prompts, params))


def _round_lengths(llm: LLM, prompts: Sequence[list[int]], params: Any) -> list[list[int]]:
    """Each answer's first has all that came before its draft had read the prompt."""

    async def count() -> list[list[int]]:
        lengths: list[list[int]] = [[] for _ in prompts]
        with progress("Measuring", total=len(prompts)) as bar:
            async for delta in llm.stream(prompts, params):
                rounds = lengths[delta.prompt_index]
                was_drafted = delta.num_accepted_tokens or delta.num_rejected_tokens
                if len(rounds) == 1 and not was_drafted:
                    rounds[0] += len(delta.token_ids)
                else:
                    rounds.append(len(delta.token_ids))
                bar.update(delta.finish_reason is not None)
        return lengths

    return asyncio.run(count())


def tokens_a_round(llm: LLM, fitted: Sequence[Fitted], depth: int) -> dict[str, float]:
    """On answers that a head was trained on. If the two differ, it is not served as it was trained.

    The requests go on a little further, since a head has less room near their end.
    """
    lengths = [len(each.runs) + 1 + 2 * HEAD_BLOCK for each in fitted]
    params = [SamplingParams(max_tokens=each, temperature=0, ignore_eos=True) for each in lengths]
    tokens = 0
    predicted = 0
    served = 0
    all_rounds = _round_lengths(llm, [answer.prompt for answer in fitted], params)
    for answer, (undrafted, *rounds) in zip(fitted, all_rounds, strict=True):
        done = undrafted - 1
        end = len(answer.runs)
        tokens += max(end - done, 0)
        served += sum(start < end for start in itertools.accumulate(rounds, initial=done))
        while done < end:
            done += min(answer.runs[done], depth) + 1
            predicted += 1
    return {"predicted": tokens / max(predicted, 1), "served": tokens / max(served, 1)}


def tally(lengths: list[int], depth: int) -> tuple[int, int]:
    """The proposals accepted and judged, given the tokens in each of an answer's deltas.

    The first may be a prefill's. Of the very last token, nobody can tell whether it was proposed.
    """
    rounds = lengths[1:-1]
    last = lengths[-1] - 1 if lengths[1:] else 0
    return sum(rounds) - len(rounds) + last, sum(min(each, depth) for each in rounds) + last


def speed(llm: LLM, prompts: Sequence[list[int]], params: SamplingParams) -> float:
    """Tokens a second for one request at a time, after its first."""

    async def time_one(prompt: list[int]) -> tuple[int, float]:
        times = [
            (len(d.token_ids), time.perf_counter()) async for d in llm.stream([prompt], params)
        ]
        return sum(tokens for tokens, _ in times[1:]), times[-1][1] - times[0][1]

    tokens, seconds = np.sum([asyncio.run(time_one(p)) for p in prompts[:_TIMED_PROMPTS]], axis=0)
    return float(tokens / max(seconds, 1e-9))


def acceptance(measured: Measured, beside: Measured | None = None) -> dict[str, float]:
    """With its 95% interval, by resampling prompts. `beside` is subtracted, prompt by prompt."""
    count = len(measured.judged)

    def rate(own: Measured | None, picked: Int[np.ndarray, "*draws prompts"]) -> np.ndarray:
        if own is None:
            return np.zeros(())
        accepted, judged = (np.array(each)[picked].sum(axis=-1) for each in own[:2])
        return accepted / np.maximum(judged, 1)

    everyone = np.arange(count)
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    low, high = np.quantile(rate(measured, draws) - rate(beside, draws), [0.025, 0.975])
    value = rate(measured, everyone) - rate(beside, everyone)
    return {"value": float(value), "low": float(low), "high": float(high)}
