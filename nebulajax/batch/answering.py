"""Answers entries with a bounded number under way, so that memory does not grow with the file."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.batch.row_settings import apply_settings, system_prompt_of
from nebulajax.engine.fields import Templated
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.stream import Stream
from nebulajax.errors import RequestError
from nebulajax.outputs import RequestOutput
from nebulajax.params import SamplingParams

_log = logging.getLogger(__name__)

Outcome = RequestOutput | str  # Or why the entry failed.


def warn_of_unused(file: PromptFile) -> None:
    """For a command that takes only the prompts."""
    if names := sorted({name for entry in file for name in entry.settings}):
        _log.warning("This command ignores the rows' own %s.", ", ".join(names))


def answer_entries(
    llm: InternalLLM,
    entries: Iterator[tuple[int, Entry]],
    params: SamplingParams,
    chat_template_kwargs: Mapping[str, Any] | None,
    on_done: Callable[[int, Entry, Outcome], None],
    usual_system: str | None = None,
) -> None:
    """Text is a user's turn, or with no `chat_template_kwargs` the start of the text to go on.

    `usual_system` is the system prompt of the entries that bring none.
    """
    ignored: set[str] = set()

    def open_stream(entry: Entry) -> Stream:
        try:
            own, chat = apply_settings(entry.settings, params) if entry.settings else (params, None)
            system = system_prompt_of(entry.settings)
        except RequestError as error:
            raise RequestError(
                f"{error} If that column is no setting, pass --norow_settings."
            ) from None
        messages = entry.messages
        if isinstance(entry.prompt, str) and chat_template_kwargs is not None:
            messages = [{"role": "user", "content": entry.prompt}]
        if not (system or (messages and messages[0].get("role") in ("system", "developer"))):
            system = usual_system
        if not messages:
            if system or (chat and chat != Templated(add_special_tokens=chat.add_special_tokens)):
                raise RequestError("The entry has settings for a chat, but is to be continued.")
            prompt = entry.prompt or ""
            if chat and isinstance(prompt, str) and "add_special_tokens" in entry.settings:
                prompt = llm.tokenize(prompt, add_special_tokens=chat.add_special_tokens)
            return llm.stream([prompt], own)
        chat = chat or Templated()
        chat.messages = [{"role": "system", "content": system}, *messages] if system else messages
        unused = set(chat.unused_fields(llm.engine.plan.target.tokenizer)) - ignored
        for name in unused:
            _log.warning("This model has no use for %s, so it is ignored.", name)
        ignored.update(unused)
        chat.chat_template_kwargs = {**(chat_template_kwargs or {}), **chat.chat_template_kwargs}
        return llm.open_chat(chat.prompt_for(llm, own), own)

    async def answer(entry: Entry) -> Outcome:
        if entry.error:
            return f"The entry {entry.error}."
        try:
            stream = open_stream(entry)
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
