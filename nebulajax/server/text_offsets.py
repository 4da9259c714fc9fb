"""Where each token begins in the text that a completion returns."""

import collections
import itertools
from typing import NamedTuple

from nebulajax.outputs import Delta, Logprobs
from nebulajax.params import SamplingParams
from nebulajax.text.detokenizer import Detokenizer
from nebulajax.text.tokenizer import Tokenizer


class PlacedToken(NamedTuple):
    token: int
    scores: Logprobs | None
    offset: int  # The characters that have begun before it.


def prompt_offsets(tokenizer: Tokenizer, given: object, token_ids: list[int]) -> list[int]:
    """Into the prompt as it was `given` if that is text, and else into the text of its ids."""
    if not isinstance(given, str):
        spelling = _Spelling(tokenizer, [], skip_special_tokens=False)
        return list(map(spelling.offset_of, token_ids))
    adds_special_tokens = tokenizer.backend.encode(given, add_special_tokens=False).ids != token_ids
    encoding = tokenizer.backend.encode(given, add_special_tokens=adds_special_tokens)
    # A span may leave out its token's leading space, so each starts where the last one ended.
    ends = itertools.accumulate((end for _, end in encoding.offsets), max, initial=0)
    return list(ends)[:-1]


class OutputOffsets:
    """For one output. A token is held back while its text is, in case of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], start: int, *, skip_special_tokens: bool
    ) -> None:
        """`start` is the length of any echo before it."""
        self._spelling = _Spelling(tokenizer, prompt, skip_special_tokens=skip_special_tokens)
        self._start = start
        self._returned = 0
        self._held = collections.deque[PlacedToken]()

    def advance(self, delta: Delta) -> list[PlacedToken]:
        self._returned += len(delta.text)
        for token, scores in zip(delta.token_ids, delta.logprobs or (), strict=True):
            self._held.append(PlacedToken(token, scores, self._spelling.offset_of(token)))
        released = []
        while self._held and (delta.finish_reason or self._held[0].offset <= self._returned):
            placed = self._held.popleft()
            offset = self._start + min(placed.offset, self._returned)
            released.append(placed._replace(offset=offset))
        return released


class _Spelling:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], *, skip_special_tokens: bool
    ) -> None:
        params = SamplingParams(skip_special_tokens=skip_special_tokens)
        self._text = Detokenizer(tokenizer, prompt, params)
        self._length = 0

    def offset_of(self, next_token: int) -> int:
        offset = self._length + self._text.unfinished_characters
        self._length += len(self._text.push(next_token))
        return offset
