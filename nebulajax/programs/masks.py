"""The tokens that a row's grammar allows at each of its positions.

A matcher is only a cache of the request's output so far, so any worker can take any row.
"""

import collections
import concurrent.futures
import functools
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import llguidance

from nebulajax.protocol.messages import LogitOptions, RowInput
from nebulajax.text.grammar import TRIAL_STACK_BYTES, Vocabulary, error_of, new_matcher

_PATIENCE_S = 0.05  # For all of a job's masks. The other rows wait meanwhile.
_COMPILE_WAIT_S = 0.02
_COMPILES_AT_ONCE = 4

_Key = tuple[int, str]
_Compiling = concurrent.futures.Future[llguidance.LLMatcher]


class RowMasks(NamedTuple):
    """The bits end at the first proposal that is not allowed, or earlier if time is short."""

    bits: list[bytes]
    error: str = ""  # Or where the grammar proved too hard to follow.
    answer_bits: Sequence[bytes] = ()  # The same with no calls, until the model has begun one.


class Masks:
    def __init__(self, vocabulary: Vocabulary | None, most_matchers: int) -> None:
        self._tokens = vocabulary.load() if vocabulary else None
        self._most_matchers = most_matchers
        self._late_s = 0.0
        # By request and grammar, with how many output tokens each has taken. The oldest is first.
        self._matchers = collections.OrderedDict[_Key, tuple[llguidance.LLMatcher, int]]()
        threading.stack_size(8 * TRIAL_STACK_BYTES)  # What passed its trial cannot overflow it.
        self._threads = concurrent.futures.ThreadPoolExecutor(_COMPILES_AT_ONCE)
        self._compile = functools.lru_cache(most_matchers)(self._begin)

    def begin_job(self) -> None:
        self._late_s = time.monotonic() + _PATIENCE_S

    def _begin(self, grammar: str) -> _Compiling:
        assert self._tokens is not None
        return self._threads.submit(new_matcher, self._tokens, grammar)

    def _matcher(self, key: _Key) -> tuple[llguidance.LLMatcher | None, int]:
        if key in self._matchers:
            return self._matchers.pop(key)
        wait_s = min(self._late_s - time.monotonic(), _COMPILE_WAIT_S)
        try:
            return self._compile(key[1]).result(wait_s).deep_copy(), 0
        except TimeoutError:
            return None, 0

    def of(self, row: RowInput) -> RowMasks:
        """None at all while its grammar compiles. The scheduler then sends the row again."""
        logit_options = row.sampling.logit_options
        assert logit_options is not None
        whole = self._follow(row, logit_options, logit_options.grammar)
        if not logit_options.answer_grammar:
            return whole
        answer = self._follow(row, logit_options, logit_options.answer_grammar)
        if answer.error and not answer.bits:  # The output is a call.
            return whole
        count = min(len(whole.bits), len(answer.bits))
        error = whole.error if count == len(whole.bits) else ""
        return RowMasks(whole.bits[:count], error, answer.bits[:count])

    def _follow(self, row: RowInput, logit_options: LogitOptions, grammar: str) -> RowMasks:
        assert self._tokens is not None
        key = logit_options.request, grammar
        matcher, taken = self._matcher(key)
        if matcher is None:
            return RowMasks([])
        committed = len(row.tokens) - row.samples + 1
        output = (row.history + row.tokens[:committed])[logit_options.prompt_length :]
        matcher.consume_tokens(output[taken:])
        self._matchers[key] = matcher, len(output)
        if len(self._matchers) > self._most_matchers:
            self._matchers.popitem(last=False)

        bits: list[bytes] = []
        proposals = row.tokens[committed:]
        matcher = matcher.deep_copy() if proposals else matcher
        for proposal in [*proposals, None]:
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                return RowMasks(bits, error_of(matcher))
            bits.append(mask)
            if (
                proposal is None
                or time.monotonic() > self._late_s
                or proposal in self._tokens.eos_tokens
                or not allows(mask, proposal)
            ):
                break
            matcher.consume_token(proposal)
        return RowMasks(bits)


def allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)
