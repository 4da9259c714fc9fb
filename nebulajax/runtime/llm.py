"""The library's entry point."""

import asyncio
import contextlib
import functools
import numbers
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import tqdm

from nebulajax.errors import RequestError
from nebulajax.models.tokenizer import Message
from nebulajax.outputs import CompletionOutput, Delta, RequestOutput
from nebulajax.params import SamplingParams
from nebulajax.runtime.choice import settle_config
from nebulajax.runtime.engine import Engine
from nebulajax.runtime.plan import Plan, make_plan
from nebulajax.runtime.samples import Deliver, Prompt, Sample, check_prompt, make_samples

Conversation = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Starts the worker processes, and returns once they have loaded and compiled everything.

    `config` is a named config or a file, and the other keywords override it. With neither
    `config` nor `model`, a config that fits the machine is picked. Any number of threads and
    event loops may share one LLM, and their requests are batched together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._start(make_plan(*settle_config(config, {"model": model, **options})))

    def _start(self, plan: Plan) -> None:
        self._plan, self._engine = plan, Engine(plan)
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def model(self) -> str:
        """The target model's id or folder."""
        return self._plan.model

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its output."""
        return self._plan.context

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in order.

        A prompt is a string or a list of token ids. `params` is one value, or one for each
        prompt. If any prompt is invalid, `RequestError` is raised before any work starts.
        """
        prompts = _as_batch(prompts, numbers.Integral)
        results = self._open(prompts, params, lambda prompt: prompt)._collect(use_tqdm)
        for prompt, result in zip(prompts, results, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        return results

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for lists of `{"role", "content"}` put through the chat template."""
        stream = self.stream_chat(conversations, params, chat_template_kwargs=chat_template_kwargs)
        return stream._collect(use_tqdm)

    def stream(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> "Stream":
        """As `generate`, but checks now and yields each `Delta` under `async for`."""
        return self._open(_as_batch(prompts, numbers.Integral), params, lambda prompt: prompt)

    def stream_chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "Stream":
        """As `chat`, but checks now and yields each `Delta` under `async for`."""
        render = functools.partial(
            self._plan.target.tokenizer.encode_chat,
            variables=chat_template_kwargs or {},
            context=self._plan.context,
        )
        return self._open(_as_batch(conversations, Mapping), params, render)

    def stats(self) -> dict[str, Any]:
        """Counters since the start, and each worker's state."""
        return self._engine.stats()

    def close(self) -> None:
        """Ends the workers, as leaving a `with` block or exiting does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, items: list[Any], params: Params, render: Callable[[Any], Prompt]) -> "Stream":
        self._engine.check_running()
        all_params = _one_each(params, len(items))
        prompts = []
        for index, item in enumerate(items):
            try:
                prompts.append(check_prompt(render(item), self._plan.target, self._plan.context))
            except RequestError as error:
                where = f"Prompt {index}: " if len(items) > 1 else ""
                raise RequestError(f"{where}{error}", error.param) from None
        return Stream(self, prompts, all_params)


class Stream:
    """Checked requests. Iterating starts them, and leaving the iteration cancels what is left."""

    def __init__(self, llm: LLM, prompts: list[list[int]], params: list[SamplingParams]) -> None:
        self.prompt_token_ids = prompts
        self._llm, self._params = llm, params

    async def __aiter__(self) -> AsyncGenerator[Delta, None]:
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def deliver(delta: Delta | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody listens.
                loop.call_soon_threadsafe(deltas.put_nowait, delta)

        with self._running(deliver) as samples:
            unfinished = len(samples)
            while unfinished:
                delta = _unless_error(await deltas.get())
                unfinished -= delta.finish_reason is not None
                yield delta

    def _collect(self, use_tqdm: bool) -> list[RequestOutput]:
        deltas: queue.SimpleQueue[Delta | Exception] = queue.SimpleQueue()
        results = [
            RequestOutput(
                prompt=None,
                prompt_token_ids=prompt,
                outputs=[
                    CompletionOutput(index=index, text="", token_ids=[], finish_reason="")
                    for index in range(params.n)
                ],
            )
            for prompt, params in zip(self.prompt_token_ids, self._params, strict=True)
        ]
        with (
            self._running(deltas.put) as samples,
            tqdm.tqdm(
                desc="Generating", total=len(samples), miniters=0, disable=not use_tqdm
            ) as bar,
        ):
            unfinished, tokens = len(samples), 0
            while unfinished:
                delta = _unless_error(deltas.get())
                output = results[delta.prompt_index].outputs[delta.index]
                if delta.index == 0:
                    results[delta.prompt_index].num_cached_tokens = delta.num_cached_tokens
                output.text += delta.text
                output.token_ids += delta.token_ids
                output.finish_reason = delta.finish_reason or ""
                unfinished -= delta.finish_reason is not None
                tokens += len(delta.token_ids)
                bar.set_postfix_str(f"{tokens} tokens", refresh=False)
                bar.update(delta.finish_reason is not None)
        return results

    @contextlib.contextmanager
    def _running(self, deliver: Deliver) -> Iterator[list[Sample]]:
        plan, engine = self._llm._plan, self._llm._engine
        samples = make_samples(
            self.prompt_token_ids, self._params, plan.target, plan.context, deliver
        )
        try:
            engine.submit(samples)
            yield samples
        finally:
            engine.cancel(samples)


def _unless_error(delta: Delta | Exception) -> Delta:
    if isinstance(delta, Exception):
        raise delta
    return delta


def _as_batch(items: Any, part: type) -> list[Any]:
    """Tells a batch from a single prompt or conversation, which is a list of `part`."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        return [items]
    items = list(items)
    return [items] if items and isinstance(items[0], part) else items


def _one_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    is_list = isinstance(params, Sequence) and all(isinstance(p, SamplingParams) for p in params)
    if not is_list or len(params) != count:
        raise RequestError(f"params must be one SamplingParams, or a list of {count}.")
    return list(params)
