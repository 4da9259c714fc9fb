"""Carries one call's deltas from the engine's thread to its caller."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator

from nebulajax.engine.loop import Engine
from nebulajax.engine.mailbox import Letter, LoopInbox, ThreadInbox
from nebulajax.engine.prompts import Checked
from nebulajax.engine.samples import Deliver, Sample, make_samples
from nebulajax.outputs import CompletionOutput, Delta, RequestOutput
from nebulajax.text.progress import progress

_DELTAS_A_TURN = 32  # A call with many outputs must not keep its event loop from others.


class Stream:
    """Checked requests. Iterating starts them, and leaving the iteration cancels what is left."""

    def __init__(
        self, owner: object, engine: Engine, prompts: list[Checked], ids: list[str]
    ) -> None:
        self.prompt_token_ids = [each.token_ids for each in prompts]
        self.has_started = False
        self.client = ""  # The engine is shared fairly between clients.
        self.tenant = ""  # Each has a prefix cache of its own.
        self.rest_s = 0.0  # As in `LoopInbox`.
        self._owner = owner  # Dropping the LLM would close the engine.
        self._engine, self._prompts, self._ids = engine, prompts, ids

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        inbox = LoopInbox(self.rest_s)
        with self._running(inbox.post) as unfinished:
            while unfinished:
                for count, (delta, sample) in enumerate(_deltas(await inbox.take(), unfinished), 1):
                    if sample.prompt_scores:
                        delta = await asyncio.to_thread(_with_prompt_scores, delta, sample)
                    yield delta
                    if count % _DELTAS_A_TURN == 0:
                        await asyncio.sleep(0)

    def wait(self, use_tqdm: bool) -> list[RequestOutput]:
        """As `collect`, for a caller with no event loop."""
        inbox, results, tokens = ThreadInbox(), self._empty_results(), 0
        with (
            self._running(inbox.post) as unfinished,
            progress("Generating", total=len(unfinished), disable=not use_tqdm) as bar,
        ):
            while unfinished:
                for delta, sample in _deltas(inbox.take(), unfinished):
                    _add(
                        results,
                        _with_prompt_scores(delta, sample) if sample.prompt_scores else delta,
                    )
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
                request_id=request_id,
                prompt=None,
                prompt_token_ids=each.token_ids,
                outputs=[
                    CompletionOutput(index=index, text="", token_ids=[], finish_reason="")
                    for index in range(each.params.n)
                ],
            )
            for request_id, each in zip(self._ids, self._prompts, strict=True)
        ]

    @contextlib.contextmanager
    def _running(self, deliver: Deliver) -> Iterator[dict[int, Sample]]:
        samples = make_samples(self._prompts, self._engine.plan, deliver, self.client, self.tenant)
        try:
            self._engine.submit(samples)
            self.has_started = True
            yield {sample.submit.request: sample for sample in samples}
        finally:
            self._engine.cancel(samples)


def _deltas(letters: list[Letter], unfinished: dict[int, Sample]) -> Iterator[tuple[Delta, Sample]]:
    """Takes each sample that ends out of `unfinished`."""
    for letter in letters:
        if isinstance(letter, Exception):
            raise letter
        if sample := unfinished.get(letter.request):
            delta = sample.advance(letter)
            if delta.finish_reason:
                del unfinished[letter.request]
            yield delta, sample


def _with_prompt_scores(delta: Delta, sample: Sample) -> Delta:
    """Only an output's first delta has them."""
    scores, sample.prompt_scores = sample.prompt_scores, None
    spelled = scores.spell(sample.submit.prompt, sample.model) if scores else None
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
    output.stop_reason = delta.stop_reason
    if delta.logprobs is not None:
        output.logprobs = output.logprobs or []
        output.logprobs += delta.logprobs
