"""Runs one call's requests, and gives its caller their deltas or their whole results."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator

from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.inboxes import LoopInbox, ThreadInbox, Update
from nebulajax.engine.loop import Engine
from nebulajax.engine.prompts import CheckedPrompt
from nebulajax.engine.samples import Deliver, Sample
from nebulajax.engine.submits import make_samples
from nebulajax.outputs import CompletionOutput, Delta, RequestOutput
from nebulajax.sched.interface import Origin
from nebulajax.text.progress import progress

_DELTAS_A_TURN = 32  # A call with many outputs must not keep its event loop from others.


class Stream:
    """Checked requests. Iterating starts them, and leaving the iteration cancels what is left."""

    def __init__(
        self, owner: object, engine: Engine, prompts: list[CheckedPrompt], request_ids: list[str]
    ) -> None:
        self.prompt_token_ids = [prompt.token_ids for prompt in prompts]
        self.has_started = False
        self.client = ""  # The engine is shared fairly between clients.
        self.tenant = ""  # Each has a prefix cache of its own.
        self.rest_s = 0.0  # As in `LoopInbox`.
        self._owner = owner  # Dropping the LLM would close the engine.
        self._engine = engine
        self._prompts = prompts
        self._request_ids = request_ids

    def use_adapter(self, adapter: KeptAdapter) -> None:
        """For all its prompts, before it starts."""
        self._prompts = [prompt._replace(adapter=adapter) for prompt in self._prompts]

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        inbox = LoopInbox(self.rest_s)
        with self._running(inbox.put, is_streamed=True) as unfinished:
            while unfinished:
                updates = await inbox.take()
                for count, (delta, sample) in enumerate(_deltas(updates, unfinished), 1):
                    if sample.prompt_scores:
                        delta = await asyncio.to_thread(_with_prompt_logprobs, delta, sample)
                    yield delta
                    if count % _DELTAS_A_TURN == 0:
                        await asyncio.sleep(0)

    def wait(self, use_tqdm: bool) -> list[RequestOutput]:
        """Blocks until the results are whole, for a caller with no event loop."""
        inbox = ThreadInbox()
        results = self._empty_results()
        generated_tokens = 0
        with (
            self._running(inbox.put, is_streamed=False) as unfinished,
            progress("Generating", total=len(unfinished), disable=not use_tqdm) as bar,
        ):
            while unfinished:
                for delta, sample in _deltas(inbox.take(), unfinished):
                    if sample.prompt_scores:
                        delta = _with_prompt_logprobs(delta, sample)
                    _add_delta(results, delta)
                    generated_tokens += len(delta.token_ids)
                    bar.set_postfix_str(f"{generated_tokens} tokens", refresh=False)
                    bar.update(1 if delta.finish_reason else 0)
        return results

    async def collect(self) -> list[RequestOutput]:
        """Waits for the whole results, as `LLM.generate` would give them."""
        results = self._empty_results()
        async with contextlib.aclosing(self.__aiter__()) as deltas:
            async for delta in deltas:
                _add_delta(results, delta)
        return results

    def _empty_results(self) -> list[RequestOutput]:
        return [
            RequestOutput(
                request_id=request_id,
                prompt=None,
                prompt_token_ids=prompt.token_ids,
                outputs=[
                    CompletionOutput(index=index, text="", token_ids=[], finish_reason="")
                    for index in range(prompt.params.n)
                ],
            )
            for request_id, prompt in zip(self._request_ids, self._prompts, strict=True)
        ]

    @contextlib.contextmanager
    def _running(self, deliver: Deliver, *, is_streamed: bool) -> Iterator[dict[int, Sample]]:
        """Submits the samples and gives them by request. On leaving, it cancels the unfinished."""
        caller = Origin(self.client, is_streamed=is_streamed)
        samples = make_samples(self._prompts, self._engine.plan, deliver, caller, self.tenant)
        try:
            self._engine.submit(samples)
            self.has_started = True
            yield {sample.request: sample for sample in samples}
        finally:
            self._engine.cancel(samples)


def _deltas(updates: list[Update], unfinished: dict[int, Sample]) -> Iterator[tuple[Delta, Sample]]:
    """Turns updates into deltas, and takes each sample that ends out of `unfinished`."""
    for update in updates:
        if isinstance(update, Exception):
            raise update
        if sample := unfinished.get(update.request):
            delta = sample.delta_for(update)
            if delta.finish_reason:
                del unfinished[update.request]
            yield delta, sample


def _with_prompt_logprobs(delta: Delta, sample: Sample) -> Delta:
    """Adds them to an output's first delta, and clears them so that no later one has them."""
    scores = sample.prompt_scores
    sample.prompt_scores = None
    assert scores
    prompt_logprobs = scores.logprobs(sample.submit.prompt, sample.model)
    return dataclasses.replace(delta, prompt_logprobs=prompt_logprobs)


def _add_delta(results: list[RequestOutput], delta: Delta) -> None:
    result = results[delta.prompt_index]
    result.weight_version = delta.weight_version
    if delta.index == 0:
        result.num_cached_tokens = max(result.num_cached_tokens, delta.num_cached_tokens)
        result.prompt_logprobs = result.prompt_logprobs or delta.prompt_logprobs
    output = result.outputs[delta.index]
    output.text += delta.text
    output.token_ids += delta.token_ids
    output.num_accepted_tokens += delta.num_accepted_tokens
    output.num_rejected_tokens += delta.num_rejected_tokens
    output.finish_reason = delta.finish_reason or ""
    output.stop_reason = delta.stop_reason
    output.error = delta.error
    if delta.logprobs is not None:
        output.logprobs = output.logprobs or []
        output.logprobs += delta.logprobs
