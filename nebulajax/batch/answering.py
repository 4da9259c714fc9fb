"""Answers rows with a bounded number under way, so that memory does not grow with the file."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from nebulajax.batch.prompt_file import Row
from nebulajax.errors import RequestError
from nebulajax.outputs import RequestOutput
from nebulajax.params import SamplingParams
from nebulajax.runtime.llm import LLM

Outcome = RequestOutput | str  # Or why the row failed.


def answer_rows(
    llm: LLM,
    rows: Iterator[tuple[int, Row]],
    params: SamplingParams,
    chat_template_kwargs: Mapping[str, Any] | None,
    on_done: Callable[[int, Row, Outcome], None],
) -> None:
    """Text is a user's turn, or with no `chat_template_kwargs` the start of the text to go on."""

    async def answer(row: Row) -> Outcome:
        if row.error:
            return f"The row {row.error}."
        messages = row.messages
        if isinstance(row.prompt, str) and chat_template_kwargs is not None:
            messages = [{"role": "user", "content": row.prompt}]
        try:
            if messages:
                stream = llm.stream_chat(
                    [messages], params, chat_template_kwargs=chat_template_kwargs
                )
            else:
                stream = llm.stream([row.prompt or ""], params)
        except RequestError as error:
            return str(error)
        (result,) = await stream.collect()
        return next((output.error for output in result.outputs if output.error), None) or result

    async def finish(index: int, row: Row) -> None:
        on_done(index, row, await answer(row))

    keep_busy(llm, itertools.starmap(finish, rows), params.n)


def keep_busy(llm: LLM, work: Iterator[Awaitable[None]], outputs_each: int = 1) -> None:
    """Awaits a few more at a time than the scheduler admits, so that one is always waiting."""

    async def take_turns() -> None:
        for each in work:
            await each

    async def run_all() -> None:
        takers = 5 * llm._plan.settings.max_active_requests // 4 // outputs_each + 1
        await asyncio.gather(*(take_turns() for _ in range(takers)))

    asyncio.run(run_all())
