"""More prompts like the user's: the target writes the end of the last turn anew.

Many answers to one prompt teach a draft little more than one does.
"""

from collections.abc import Set

from nebulajax.params import SamplingParams
from nebulajax.runtime.llm import LLM

_MOST_REWRITTEN = 48  # Tokens, so that a long prompt's variant costs less than its answer.


def rewritten_span(prompt: list[int], turn_ends: Set[int]) -> range:
    """The last two thirds of the last closed turn. It is empty in text that has no turns."""
    start, end = [0, 0, *(at for at, token in enumerate(prompt) if token in turn_ends)][-2:]
    return range(max(start + (end - start + 2) // 3, end - _MOST_REWRITTEN), end)


async def vary(llm: LLM, prompt: list[int], turn_ends: Set[int], most: int, seed: int) -> list[int]:
    """A prompt of at most `most` tokens that starts and ends as this one does."""
    span = rewritten_span(prompt, turn_ends)
    if not span:
        return prompt
    head, tail = prompt[: span.start], prompt[span.stop :]
    room = min(2 * len(span), most - len(head) - len(tail))
    params = SamplingParams(max_tokens=room, temperature=1, top_p=0.95, seed=seed)
    (result,) = await llm.stream([head], params).collect()
    return head + [token for token in result.outputs[0].token_ids if token not in turn_ends] + tail
