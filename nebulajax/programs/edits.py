"""Works out which logits a row's penalties, biases and `min_tokens` change, and by how much."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nebulajax.protocol.messages import RowInput
from nebulajax.sampling.penalties import Edits

_BANNED = 1e9  # Finite, so that a grammar which allows nothing else still wins.


class LogitChanges(NamedTuple):
    """For one position."""

    ids: Int[np.ndarray, " edits"]
    values: Float[np.ndarray, "3 edits"]  # As `Edits.changes`.


NO_CHANGES = LogitChanges(np.zeros(0, np.int32), np.zeros((3, 0), np.float32))


def changes_for(row: RowInput, positions: int, recent: int | None = None) -> list[LogitChanges]:
    """After each of the row's last `positions` tokens. `recent` limits how far back to look."""
    logit_options = row.sampling.logit_options
    assert logit_options is not None
    first_length = row.start + bool(row.source_pages) + len(row.tokens) - positions + 1
    banned = (
        logit_options.stop_token_ids
        if first_length - logit_options.prompt_length < logit_options.min_tokens
        else []
    )
    tokens = np.array(row.history + row.tokens if logit_options.has_penalty else [], np.int32)
    # The other penalties are for the output alone.
    since = 0 if logit_options.repetition_penalty != 1 else logit_options.prompt_length
    since = max(since, len(tokens) - recent) if recent else since
    named = np.array(
        [*logit_options.logit_bias, *banned, *(e[-1] for e in logit_options.bad_words)], np.int32
    )
    output = (
        (row.history + row.tokens)[logit_options.prompt_length :] if logit_options.bad_words else []
    )
    ids = np.unique(np.concatenate([tokens[since:], named]))
    places = np.searchsorted(ids, tokens[since:])

    bias = np.zeros(len(ids), np.float32)
    bias[np.searchsorted(ids, list(logit_options.logit_bias))] = list(
        logit_options.logit_bias.values()
    )
    ban = _BANNED * np.isin(ids, banned)
    changes = []
    for length in range(first_length, first_length + positions):
        known = places[: max(length - since, 0)]
        counts = np.bincount(
            known[max(logit_options.prompt_length - since, 0) :], minlength=len(ids)
        )
        factor = np.ones(len(ids))
        factor[known] = logit_options.repetition_penalty
        penalty = logit_options.frequency_penalty * counts + logit_options.presence_penalty * (
            counts > 0
        )
        penalty = penalty + ban * (length - logit_options.prompt_length < logit_options.min_tokens)
        so_far = output[: length - logit_options.prompt_length]
        for *before, last in logit_options.bad_words:
            if not before or so_far[-len(before) :] == before:
                penalty[np.searchsorted(ids, last)] = _BANNED
        changes.append(LogitChanges(ids, np.stack([bias, factor, penalty], dtype=np.float32)))
    return changes


def pack_edits(changes: Sequence[LogitChanges], rows: int, size: int) -> Edits:
    """One of `changes` for each row. What does not fit in `size` is left out."""
    places: Any = np.full((2, size), rows, np.int32)
    values: Any = np.zeros((3, size), np.float32)
    start = 0
    for row, own in enumerate(changes):
        if count := min(len(own.ids), size - start):
            part = slice(start, start := start + count)
            places[0, part] = row
            places[1, part] = own.ids[:count]
            values[:, part] = own.values[:, :count]
    return Edits(places, values)
