"""Carries one call's deltas from the engine's thread to its caller."""

import asyncio
import contextlib
import dataclasses
import queue
from collections.abc import AsyncGenerator, Iterator

from nebulajax.engine.loop import Engine
from nebulajax.engine.mailbox import Inbox
from nebulajax.engine.prompts import Checked
from nebulajax.engine.samples import Deliver, Sample, make_samples
from nebulajax.outputs import CompletionOutput, Delta, RequestOutput
from nebulajax.text.progress import progress

_DELTAS_A_TURN = 32  # A call with many outputs must not keep its event loop from others.


class Stream:
    """Checked requests. Iterating starts them, and leaving the iteration cancels what is left."""

    def __init__(self, owner: object, engine: Engine, prompts: list[Checked]) -> None:
        self.prompt_token_ids = [each.token_ids for each in prompts]
        self.has_started = False
        self.client = ""  # The engine is shared fairly between clients.
        self.rest_s = 0.0  # As in `Inbox`.
        self._owner = owner  # Dropping the LLM would close the engine.
        self._engine, self._prompts = engine, prompts

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        inbox = Inbox(self.rest_s)
        with self._running(inbox.post) as samples:
            unfinished, unscored = len(samples), _unscored(samples)
            while unfinished:
                for count, delta in enumerate(map(_unless_error, await inbox.take()), 1):
                    if unscored and (own := unscored.pop((delta.prompt_index, delta.index), None)):
                        delta = await asyncio.to_thread(_with_prompt_scores, delta, own)
                    unfinished -= delta.finish_reason is not None
                    yield delta
                    if count % _DELTAS_A_TURN == 0:
                        await asyncio.sleep(0)

    def wait(self, use_tqdm: bool) -> list[RequestOutput]:
        """As `collect`, for a caller with no event loop."""
        deltas: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()
        results = self._empty_results()
        with (
            self._running(deltas.put) as samples,
            progress("Generating", total=len(samples), disable=not use_tqdm) as bar,
        ):
            unfinished, unscored, tokens = len(samples), _unscored(samples), 0
            while unfinished:
                delta = _unless_error(deltas.get())
                if unscored and (sample := unscored.pop((delta.prompt_index, delta.index), None)):
                    delta = _with_prompt_scores(delta, sample)
                _add(results, delta)
                unfinished -= delta.finish_reason is not None
                tokens += len(delta.token_ids)
                bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                bar.update(delta.finish_reason is not None)
        return results

    async def collect(self) -> list[RequestOutput]:
        """Waits for the whole results, as `LLM.generate` would give them."""
        results = self._empty_results()
        async with contextlib.aclosing(self.__aiter__()) as deltas:
            async for delta in deltas:
                _add(results, delta)
        return results

    def _empty_results(self) -> list[RequestOutput]:
        return [
            RequestOutput(
                prompt=None,
                prompt_token_ids=each.token_ids,
                outputs=[
                    CompletionOutput(index=index, text="", token_ids=[], finish_reason="")
                    for index in range(each.params.n)
                ],
            )
            for each in self._prompts
        ]

    @contextlib.contextmanager
    def _running(self, deliver: Deliver) -> Iterator[list[Sample]]:
        samples = make_samples(self._prompts, self._engine.plan, deliver, self.client)
        try:
            self._engine.submit(samples)
            self.has_started = True
            yield samples
        finally:
            self._engine.cancel(samples)


def _unscored(samples: list[Sample]) -> dict[tuple[int, int], Sample]:
    """Those whose first delta is to bring the prompt's scores."""
    return {(each.prompt_index, each.index): each for each in samples if each.prompt_scores}


def _with_prompt_scores(delta: Delta, sample: Sample) -> Delta:
    assert sample.prompt_scores
    spelled = sample.prompt_scores.spell(sample.submit.prompt, sample.model)
    return dataclasses.replace(delta, prompt_logprobs=spelled)


def _add(results: list[RequestOutput], delta: Delta) -> None:
    result = results[delta.prompt_index]
    output = result.outputs[delta.index]
    if delta.index == 0:
        result.num_cached_tokens = max(result.num_cached_tokens, delta.num_cached_tokens)
        result.prompt_logprobs = result.prompt_logprobs or delta.prompt_logprobs
    output.text += delta.text
    output.token_ids += delta.token_ids
    output.finish_reason, output.error = delta.finish_reason or "", delta.error
    if delta.logprobs is not None:
        output.logprobs = output.logprobs or []
        output.logprobs += delta.logprobs


def _unless_error(delta: Delta | Exception) -> Delta:
    if isinstance(delta, Exception):
        raise delta
    return delta
