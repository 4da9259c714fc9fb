"""The tokens that a row's grammar allows at each of its positions.

A matcher is only a cache of the request's output so far, so any worker can take any row.
"""

import collections
from typing import NamedTuple

import llguidance

from nebulajax.protocol.messages import RowInput
from nebulajax.text.grammar import LIMITS, Vocabulary


class RowMasks(NamedTuple):
    bits: list[bytes]  # They end at the first proposal that is not allowed, which is rejected.
    error: str = ""  # Or where the grammar proved too hard to follow.


class Masks:
    def __init__(self, vocabulary: Vocabulary | None, most_matchers: int) -> None:
        self._tokens = vocabulary.load() if vocabulary else None
        self._most_matchers = most_matchers
        # By request, with how many output tokens each has taken. The least recently used is first.
        self._matchers = collections.OrderedDict[int, tuple[llguidance.LLMatcher, int]]()

    def of(self, row: RowInput) -> RowMasks:
        extras = row.sampling.extras
        assert extras is not None and self._tokens is not None
        if extras.request in self._matchers:
            matcher, taken = self._matchers.pop(extras.request)
        else:
            matcher = llguidance.LLMatcher(self._tokens, extras.grammar, log_level=0, limits=LIMITS)
            taken = 0
        committed = len(row.tokens) - row.samples + 1
        output = (row.history + row.tokens[:committed])[extras.prompt_length :]
        matcher.consume_tokens(output[taken:])
        self._matchers[extras.request] = matcher, len(output)
        if len(self._matchers) > self._most_matchers:
            self._matchers.popitem(last=False)

        bits: list[bytes] = []
        proposals = row.tokens[committed:]
        matcher = matcher.deep_copy() if proposals else matcher
        for proposal in [*proposals, None]:
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                return RowMasks(bits, matcher.get_error().strip().split("\n")[0][:300])
            bits.append(mask)
            if (
                proposal is None
                or proposal in self._tokens.eos_tokens
                or not _allows(mask, proposal)
            ):
                break
            matcher.consume_token(proposal)
        return RowMasks(bits)


def _allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
