"""Prints a call's outputs while they are generated."""

import sys

from nebulajax.engine.stream import Stream
from nebulajax.text.printing import write_now


async def print_in_order(stream: Stream, prompts: list[str], samples: int) -> list[str | None]:
    """One output streams while the later ones gather. Returns their finish reasons."""
    has_several = len(prompts) * samples > 1
    unprinted = [f"> {text}\n" if has_several else "" for text in prompts for _ in range(samples)]
    finish_reasons: list[str | None] = [None] * len(unprinted)
    current = 0
    async for delta in stream:
        index = delta.prompt_index * samples + delta.index
        unprinted[index] += delta.text
        if delta.finish_reason:
            unprinted[index] += "\n\n" if has_several else "\n"
            finish_reasons[index] = delta.finish_reason
        if delta.error:
            print(f"An answer failed: {delta.error}", file=sys.stderr)
        while current < len(unprinted):
            write_now(unprinted[current], sys.stdout)
            unprinted[current] = ""
            if not finish_reasons[current]:
                break
            current += 1
    return finish_reasons
