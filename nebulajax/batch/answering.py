"""Answers entries with a bounded number under way, so that memory does not grow with the file."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from nebulajax.batch.prompt_file import Entry
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import RequestError
from nebulajax.outputs import RequestOutput
from nebulajax.params import SamplingParams

Outcome = RequestOutput | str  # Or why the entry failed.


def answer_entries(
    llm: InternalLLM,
    entries: Iterator[tuple[int, Entry]],
    params: SamplingParams,
    chat_template_kwargs: Mapping[str, Any] | None,
    on_done: Callable[[int, Entry, Outcome], None],
) -> None:
    """Text is a user's turn, or with no `chat_template_kwargs` the start of the text to go on."""

    async def answer(entry: Entry) -> Outcome:
        if entry.error:
            return f"The entry {entry.error}."
        messages = entry.messages
        if isinstance(entry.prompt, str) and chat_template_kwargs is not None:
            messages = [{"role": "user", "content": entry.prompt}]
        try:
            if messages:
                stream = llm.stream_chat(
                    [messages], params, chat_template_kwargs=chat_template_kwargs
                )
            else:
                stream = llm.stream([entry.prompt or ""], params)
        except RequestError as error:
            return str(error)
        (result,) = await stream.collect()
        return next((output.error for output in result.outputs if output.error), None) or result

    async def finish(index: int, entry: Entry) -> None:
        on_done(index, entry, await answer(entry))

    keep_busy(llm, itertools.starmap(finish, entries), params.n)


def keep_busy(llm: InternalLLM, work: Iterator[Awaitable[None]], outputs_each: int = 1) -> None:
    """Awaits a few more at a time than the scheduler admits, so that one is always waiting."""

    async def take_turns() -> None:
        for each in work:
            await each

    async def run_all() -> None:
        takers = 5 * llm.engine.plan.settings.max_active_requests // 4 // outputs_each + 1
        await asyncio.gather(*(take_turns() for _ in range(takers)))

    asyncio.run(run_all())
