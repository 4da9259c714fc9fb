"""Cuts a stream's deltas wherever the proposer changes, for `return_proposers`."""

import contextlib
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Iterator

from nebulajax.outputs import Delta


async def by_proposer(deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Delta, None]:
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            for piece in _pieces(delta) if delta.proposers else [delta]:
                yield piece


def _pieces(delta: Delta) -> Iterator[Delta]:
    """The last has the ending, and the counts of proposals."""
    start = 0
    for _, same in itertools.groupby(delta.proposers):
        end = start + len(list(same))
        piece = dataclasses.replace(
            delta,
            text="".join(delta.token_texts[start:end]),
            token_ids=delta.token_ids[start:end],
            proposers=delta.proposers[start:end],
            token_texts=delta.token_texts[start:end],
            logprobs=delta.logprobs and delta.logprobs[start:end],
            prompt_logprobs=None if start else delta.prompt_logprobs,
        )
        if end < len(delta.proposers):
            piece = dataclasses.replace(
                piece,
                finish_reason=None,
                stop_reason=None,
                error=None,
                num_accepted_tokens=0,
                num_rejected_tokens=0,
            )
        yield piece
        start = end
