"""The tokens that a request may choose at each place of a round.

That depends on its grammar, its allowed tokens and its bad words, and on the round's proposals. So
the host works it out while the target's pass runs.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import llguidance
import numpy as np

from nebulajax.protocol.messages import LogitOptions
from nebulajax.protocol.steps import Feed, Step
from nebulajax.text.grammar import TRIAL_STACK_BYTES, Vocabulary, error_of, new_matcher

_PATIENCE_S = 0.05  # For all of a round's masks. The other rows wait meanwhile.
_COMPILE_WAIT_S = 0.02
_COMPILES_AT_ONCE = 4
_MOST_SPELLINGS = 32  # A mask that allows more tokens than this forces none.

_Key = tuple[int, str]  # A request, and a grammar.
_Compiling = concurrent.futures.Future[llguidance.LLMatcher]


class RowMasks(NamedTuple):
    """They end at the first proposal that is not allowed, or earlier if time is short.

    There are none at all while the grammar compiles, and the row then commits nothing.
    """

    allowed: list[bytes]
    error: str = ""  # Why they end, if the grammar proved too hard to follow there.
    calls: Sequence[bytes] = ()  # As in `Constraints`, until the model has begun a call.


@dataclasses.dataclass(slots=True)
class _Text:
    """The host's copy of a slot's tokens. It hears of joins, feeds, and each round's commits."""

    options: LogitOptions
    tokens: list[int]


class Masks:
    def __init__(self, vocabulary: Vocabulary | None, mask_bytes: int, most_matchers: int) -> None:
        self._vocabulary = vocabulary
        self._everything = b"\xff" * mask_bytes
        self._texts: dict[int, _Text] = {}  # By slot, for the requests that have masks.
        self._deadline_s = 0.0
        # Each with the output tokens that it has taken, the oldest first. A matcher is only a cache
        # of the output so far, so any worker can take any request.
        self._matchers = collections.OrderedDict[_Key, tuple[llguidance.LLMatcher, list[int]]]()
        self._most_matchers = most_matchers
        threading.stack_size(8 * TRIAL_STACK_BYTES)  # What passed its trial cannot overflow it.
        self._threads = concurrent.futures.ThreadPoolExecutor(_COMPILES_AT_ONCE)
        self._compile = functools.lru_cache(most_matchers)(self._begin_compiling)

    def warm_up(self) -> None:
        """Builds the tokenizer now. The first grammar would hold every row up for a second."""
        _ = self._tokenizer

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer | None:
        return self._vocabulary.load() if self._vocabulary else None

    def note(self, changes: Iterable[Step | Feed]) -> None:
        """Follows which requests are in the slots, and the tokens that other workers gave them."""
        for change in changes:
            if isinstance(change, Feed):
                self._note_feed(change)
                continue
            for join in change.joins:
                options = join.sampling.logit_options
                if options and options.has_masks:
                    self._texts[join.slot] = _Text(options, list(join.tokens))
                else:
                    self._texts.pop(join.slot, None)
            for leave in change.leaves:
                self._texts.pop(leave.slot, None)

    def extend(self, slot: int, length: int, last_tokens: list[int]) -> None:
        """Notes a slot's newest tokens, which end at `length`. They may overlap those known."""
        text = self._texts.get(slot)
        missing = length - len(text.tokens) if text else 0
        if text and missing > 0:
            assert missing <= len(last_tokens), "the masks have missed some of a request's tokens"
            text.tokens += last_tokens[-missing:]

    def constrained_rows(self, slots: Sequence[int]) -> list[int]:
        """The places, among a round's slots, of those that need masks."""
        if not self._texts:
            return []
        return [row for row, slot in enumerate(slots) if slot in self._texts]

    def begin_round(self) -> None:
        self._deadline_s = time.monotonic() + _PATIENCE_S

    def for_row(self, slot: int, proposals: list[int]) -> RowMasks:
        """A mask for the slot's next token, and one after each proposal."""
        text = self._texts[slot]
        options = text.options
        output = text.tokens[options.prompt_length :]
        if options.grammar:
            masks = self._for_grammar(options, output, proposals)
        else:
            masks = RowMasks([options.allowed or self._everything] * (len(proposals) + 1))
        if not options.bad_words:
            return masks

        banned = [
            _banned(options, output + proposals[:place]) for place in range(len(masks.allowed))
        ]
        allowed = []
        for mask, tokens in zip(masks.allowed, banned, strict=True):
            rest = _without_tokens(mask, tokens)
            allowed.append(rest if any(rest) else mask)  # A grammar that allows no other wins.
        return RowMasks(allowed, masks.error, list(map(_without_tokens, masks.calls, banned)))

    def forced(self, slot: int, most: int) -> list[int]:
        """The slot's next tokens, for as long as its grammar allows only one text."""
        text = self._texts[slot]
        options = text.options
        if not (options.grammar and self._tokenizer):
            return []
        output = text.tokens[options.prompt_length :]
        matcher = self._matcher_after((options.request, options.grammar), output)
        if matcher is None:
            return []
        matcher = matcher.deep_copy()
        tokens: list[int] = []
        while len(tokens) < most and time.monotonic() < self._deadline_s:
            token = _forced_token(matcher.compute_bitmask(), self._tokenizer)
            if token is None or matcher.is_error():
                break
            tokens.append(token)
            if token in self._tokenizer.eos_tokens:
                break
            matcher.consume_token(token)
        return tokens

    def _note_feed(self, feed: Feed) -> None:
        for row in self.constrained_rows(feed.slots):
            self.extend(feed.slots[row], feed.lengths[row], feed.tokens[row])

    def _for_grammar(
        self, options: LogitOptions, output: list[int], proposals: list[int]
    ) -> RowMasks:
        whole = self._follow((options.request, options.grammar), output, proposals)
        if not options.answer_grammar:
            return whole
        answer = self._follow((options.request, options.answer_grammar), output, proposals)
        if answer.error and not answer.allowed:  # The output is a call.
            return whole
        count = min(len(whole.allowed), len(answer.allowed))
        error = whole.error if count == len(whole.allowed) else ""
        calls = list(map(_without_mask, whole.allowed, answer.allowed))
        return RowMasks(answer.allowed[:count], error, calls)

    def _follow(self, key: _Key, output: list[int], proposals: list[int]) -> RowMasks:
        assert self._tokenizer is not None
        matcher = self._matcher_after(key, output)
        if matcher is None:
            return RowMasks([])

        masks: list[bytes] = []
        if proposals:
            matcher = matcher.deep_copy()
        for proposal in [*proposals, None]:
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                return RowMasks(masks, error_of(matcher))
            masks.append(mask)
            if proposal is None or proposal in self._tokenizer.eos_tokens:
                break
            if not allows(mask, proposal) or time.monotonic() > self._deadline_s:
                break
            matcher.consume_token(proposal)
        return RowMasks(masks)

    def _matcher_after(self, key: _Key, output: list[int]) -> llguidance.LLMatcher | None:
        """One that has taken `output`, and must take no more. It is None while it compiles."""
        matcher, taken = self._take_matcher(key, output)
        if matcher is not None:
            matcher.consume_tokens(output[taken:])
            self._matchers[key] = matcher, output
            if len(self._matchers) > self._most_matchers:
                self._matchers.popitem(last=False)
        return matcher

    def _take_matcher(
        self, key: _Key, output: list[int]
    ) -> tuple[llguidance.LLMatcher | None, int]:
        """A matcher and how much of `output` it has taken, or None while its grammar compiles."""
        if key in self._matchers:
            matcher, taken = self._matchers.pop(key)
            # It may have taken tokens that were dropped, when its request was interrupted.
            if output[: len(taken)] == taken:
                return matcher, len(taken)
        _, grammar = key
        wait_s = min(self._deadline_s - time.monotonic(), _COMPILE_WAIT_S)
        try:
            return self._compile(grammar).result(wait_s).deep_copy(), 0
        except TimeoutError:
            return None, 0

    def _begin_compiling(self, grammar: str) -> _Compiling:
        assert self._tokenizer is not None
        return self._threads.submit(new_matcher, self._tokenizer, grammar)


def allows(mask: bytes, token: int) -> bool:
    index, bit = divmod(token, 8)
    return index < len(mask) and bool(mask[index] >> bit & 1)


def _forced_token(mask: bytes, tokenizer: llguidance.LLTokenizer) -> int | None:
    """The longest allowed token whose text comes next, whichever allowed token is chosen."""
    if int.from_bytes(mask, "little").bit_count() > _MOST_SPELLINGS:
        return None
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    texts = {token: tokenizer.decode_bytes([token]) for token in np.flatnonzero(bits).tolist()}
    certain = [
        token
        for token, text in texts.items()
        if all(text.startswith(other) or other.startswith(text) for other in texts.values())
    ]
    return max(certain, key=lambda token: len(texts[token]), default=None)


def _banned(options: LogitOptions, output: list[int]) -> list[int]:
    """The tokens that would complete a bad word."""
    return [
        last
        for *before, last in options.bad_words
        if not before or output[-len(before) :] == before
    ]


def _without_tokens(mask: bytes, tokens: list[int]) -> bytes:
    rest = bytearray(mask)
    for token in tokens:
        index, bit = divmod(token, 8)
        rest[index] &= ~(1 << bit)
    return bytes(rest)


def _without_mask(mask: bytes, others: bytes) -> bytes:
    rest = int.from_bytes(mask, "little") & ~int.from_bytes(others, "little")
    return rest.to_bytes(len(mask), "little")
