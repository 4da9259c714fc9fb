"""The target's choices and log-probabilities for the rows that have `LogitOptions`.

They come from the job's hidden states, by a second program that takes a slice of positions at a
time. So other rows pay nothing for these options, and a long prompt's logits are never all alive.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from nebulajax.kernels.reference import Kernels
from nebulajax.models.decoder import Decoder
from nebulajax.params import MAX_BAD_WORDS, MAX_BIASES, MAX_LOGPROBS, MAX_STOPS
from nebulajax.programs.edits import NO_CHANGES, LogitChanges, changes_for, pack_edits
from nebulajax.programs.masks import Masks, RowMasks, allows
from nebulajax.programs.packing import Chosen, pack_sampling, padded
from nebulajax.protocol.messages import NOT_FINITE, RowInput, Sampling, Scored
from nebulajax.protocol.start import Setup
from nebulajax.sampling.choice import best, score
from nebulajax.sampling.filters import SamplingRows, largest
from nebulajax.sampling.penalties import Edits

_EDITS_A_POSITION = 512
_MATCHERS_A_ROW = 8
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class ScoringInput(NamedTuple):
    hidden: Float[Array, "slice hidden"]
    positions: Int[Array, " slice"]  # 0 for padding.
    given: Int[Array, " slice"]  # The token to score, or -1 to choose one.
    sampling: SamplingRows
    edits: Edits
    allowed: UInt32[Array, "slice vocab/32"]


class ScoringOutput(NamedTuple):
    token_ids: Int[Array, " slice"]
    logprobs: Float[Array, " slice"]
    ranks: Int[Array, " slice"]
    top_ids: Int[Array, "slice top"]
    top_logprobs: Float[Array, "slice top"]


class _Head(NamedTuple):
    """As much of `decoder.Ops` as the last matmul needs."""

    kernels: Kernels
    live_tokens: Int[Array, ""]

    def matmul(self, x: Float[Array, "tokens in"], matrix: Array) -> Float[Array, "tokens out"]:
        return self.kernels.matmul(x, matrix, self.live_tokens)


def score_slice(model: Decoder, step: ScoringInput, kernels: Kernels) -> ScoringOutput:
    ops: Any = _Head(kernels, (step.positions > 0).sum())
    logits = model.logits(step.hidden, ops)
    bits = step.allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    masked = jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)
    chosen = best(score(masked, step.positions, step.sampling, step.edits)).checked(NOT_FINITE)
    chosen = jnp.where(step.given < 0, chosen, step.given)
    own = jnp.take_along_axis(logits, chosen[:, None], axis=1)
    top, top_ids = largest(logits, min(MAX_LOGPROBS, logits.shape[1]))
    # In one array, so that the same token gets the very same number in both.
    both = jnp.concatenate([own, top], axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    both = jnp.nan_to_num(jnp.clip(both, _LEAST_LOGPROB, 0), nan=_LEAST_LOGPROB)
    return ScoringOutput(chosen, both[:, 0], 1 + (logits > own).sum(axis=1), top_ids, both[:, 1:])


class _Position(NamedTuple):
    row: int
    source: int  # Among the job's tokens.
    position: int
    given: int
    top: int | None  # How many of the likeliest to report.
    sampling: Sampling = Sampling()
    changes: LogitChanges = NO_CHANGES
    mask: bytes = b""
    # If there are any, this is the model's unmasked choice, which stands only if it is one of them.
    # Otherwise the next position, which is the same one with the answer's mask, decides.
    call_tokens: bytes = b""


def edit_capacity(setup: Setup, size: int) -> int:
    """Any one position must fit, however long its history."""
    longest = setup.limits.context + MAX_BIASES + 2 * (MAX_STOPS + MAX_BAD_WORDS)
    return max(min(longest, setup.weights.spec.vocab_size), size * _EDITS_A_POSITION)


def pack_slice(
    setup: Setup, size: int, positions: Sequence[_Position] = (), hidden: np.ndarray | None = None
) -> ScoringInput:
    spec = setup.weights.spec
    states: Any = np.zeros((size, spec.hidden_size), np.dtype(setup.dtype))
    allowed: Any = np.full((size, -(-spec.vocab_size // 32)), 2**32 - 1, np.uint32)
    if hidden is not None:
        states[: len(positions)] = hidden[[each.source for each in positions]]
    for words, each in zip(allowed, positions, strict=False):
        if each.mask:
            words[:] = np.frombuffer(each.mask, np.uint32, len(words))
    return ScoringInput(
        hidden=states,
        positions=padded([each.position for each in positions], np.int32, size),
        given=padded([each.given for each in positions], np.int32, size),
        sampling=pack_sampling([each.sampling for each in positions], size),
        edits=pack_edits([each.changes for each in positions], size, edit_capacity(setup, size)),
        allowed=allowed,
    )


class Scorer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._masks = Masks(setup.vocabulary, _MATCHERS_A_ROW * setup.limits.batch_rows)

    def complete(
        self,
        rows: Sequence[RowInput],
        finish_job: Callable[[], tuple[Chosen, Array]],
        programs: Mapping[int, Callable[[ScoringInput], ScoringOutput]],
    ) -> Chosen:
        """Makes the masks while the job runs. `finish_job` gives its result and hidden states."""
        errors: dict[int, str] = {}
        self._masks.begin_job()
        positions = list(self._positions(rows, errors))
        chosen, hidden = finish_job()
        parts = list(self._slices(positions, max(programs)))
        outputs = []
        for part in parts:
            size = min(size for size in programs if self._fits(part, size))
            outputs.append(programs[size](pack_slice(self._setup, size, part, np.asarray(hidden))))
        scored = collections.defaultdict(list)
        has_called = False
        for part, output in zip(parts, jax.device_get(outputs), strict=True):
            results = zip(part, *(column.tolist() for column in output), strict=False)
            for each, token, logprob, rank, top_ids, top_logprobs in results:
                if has_called:
                    has_called = False
                    continue
                has_called = token >= 0 and allows(each.call_tokens, token)
                if each.call_tokens and not has_called:
                    continue
                if each.given < 0:
                    chosen.tokens[each.row].append(token)
                if (top := each.top) is not None:
                    scored[each.row].append(
                        Scored(logprob, rank, top_ids[:top], top_logprobs[:top])
                    )
        # An error beyond a rejected proposal is one that the request would never have met.
        failures = {
            index: f"The grammar became too complex to follow: {error}"
            for index, error in errors.items()
            if _all_accepted(rows[index], chosen.tokens[index])
        }
        return chosen._replace(scored=scored, failures=failures)

    def _positions(self, rows: Sequence[RowInput], errors: dict[int, str]) -> Iterator[_Position]:
        offset = 0
        for index, row in enumerate(rows):
            first = offset
            offset = offset + len(row.tokens)
            logit_options = row.sampling.logit_options
            if logit_options is None:
                continue
            for at, token in enumerate(row.followers):
                yield _Position(
                    index, first + at, row.start + at + 1, token, logit_options.prompt_logprobs
                )
            if not row.samples:
                continue
            masks = (
                self._masks.of(row)
                if logit_options.grammar
                else RowMasks([logit_options.allowed] * row.samples)
            )
            if masks.error:
                errors[index] = masks.error
            first_sampled = len(row.tokens) - row.samples
            pairs = zip(changes_for(row, row.samples), masks.bits, strict=False)
            for number, (changes, mask) in enumerate(pairs):
                at = first_sampled + number
                place = (index, first + at, row.start + at + 1)
                unmasked = _Position(*place, -1, logit_options.logprobs, row.sampling, changes)
                if masks.answer_bits and masks.answer_bits[number] != mask:
                    call_tokens = _without(mask, masks.answer_bits[number])
                    mask = masks.answer_bits[number]
                    yield unmasked._replace(call_tokens=call_tokens)
                yield unmasked._replace(mask=mask)

    def _slices(self, positions: list[_Position], size: int) -> Iterator[list[_Position]]:
        part: list[_Position] = []
        edits = 0
        capacity = edit_capacity(self._setup, size)
        for each in positions:
            if part and (len(part) == size or edits + len(each.changes.ids) > capacity):
                yield part
                part = []
                edits = 0
            part.append(each)
            edits += len(each.changes.ids)
        if part:
            yield part

    def _fits(self, part: list[_Position], size: int) -> bool:
        edits = sum(len(each.changes.ids) for each in part)
        return len(part) <= size and edits <= edit_capacity(self._setup, size)


def _all_accepted(row: RowInput, chosen: list[int]) -> bool:
    return row.tokens[len(row.tokens) - row.samples + 1 :][: len(chosen)] == chosen


def _without(mask: bytes, others: bytes) -> bytes:
    return (np.frombuffer(mask, np.uint8) & ~np.frombuffer(others, np.uint8)).tobytes()
