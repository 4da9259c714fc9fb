"""Turns the scheduler's steps and feeds into cells to set in the slot table."""

import collections
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.programs.slot_table import Field, table_shapes
from nebulajax.protocol.messages import Limits, LogitOptions, Role
from nebulajax.protocol.steps import Feed, Join, Step

EDIT_SIZES = (256, 8192)  # The cells in one program.

Cells = Int[np.ndarray, "2 edits"]

_CAPACITY = {Role.TARGET: Field.TARGET_CAPACITY, Role.DRAFT: Field.DRAFT_CAPACITY}
_NO_OPTIONS = LogitOptions(request=0, prompt_length=0)
_PADDING = 2**31 - 1


class _Array:
    """Where one of the table's arrays lies among all the cells."""

    def __init__(self, first: int, width: int) -> None:
        self.first = first
        self.width = width

    def place(self, slot: int, column: int = 0) -> int:
        return self.first + slot * self.width + column


class TableEdits:
    def __init__(self, limits: Mapping[Role, Limits]) -> None:
        shapes, structure = jax.tree.flatten(table_shapes(limits))
        firsts = itertools.accumulate([shape.size for shape in shapes], initial=0)
        arrays = [
            _Array(first, shape.shape[1]) for shape, first in zip(shapes, firsts, strict=False)
        ]
        self._table: Any = jax.tree.unflatten(structure, arrays)
        self._is_draft_alone = Role.TARGET not in limits
        self._granted_pages: dict[tuple[int, Role], int] = {}
        # No cell may be set twice in one scatter, so these keep only the last value of each.
        self._fields: dict[int, int] = {}  # By place.
        # By slot, stretches of cells: the first one's place, and the values.
        self._stretches = collections.defaultdict[int, list[tuple[int, Sequence[int]]]](list)
        self._references: dict[int, list[int]] = {}  # By slot.

    def cells_for(self, changes: Iterable[Step | Feed]) -> list[Cells]:
        """The input of each edit that is needed, if any is."""
        for change in changes:
            if isinstance(change, Step):
                self._add_step(change)
            else:
                self._add_feed(change)
        if not self._fields:
            return []
        stretches = [stretch for of_slot in self._stretches.values() for stretch in of_slot]
        for slot, tokens in self._references.items():
            stretches.append((self._table.reference.place(slot), tokens))
        cells = _as_cells(self._fields, stretches)
        self._references.clear()
        self._fields.clear()
        self._stretches.clear()
        return _in_programs(cells)

    def _add_step(self, step: Step) -> None:
        for join in step.joins:
            self._add_join(join)
        for grant in step.grants:
            if grant.device_pages:
                first = self._granted_pages[grant.slot, grant.role]
                pages = first + len(grant.device_pages)
                self._granted_pages[grant.slot, grant.role] = pages
                place = self._table.pages[grant.role].place(grant.slot, first)
                self._stretches[grant.slot].append((place, grant.device_pages))
                self._set(grant.slot, _CAPACITY[grant.role], pages * PAGE_TOKENS)
        for restore in step.restores:
            if restore.role is Role.DRAFT:
                self._set(restore.slot, Field.DRAFT_VALID, restore.next_to_read)
        for reference in step.references:
            self._references[reference.slot] = reference.tokens
            self._set(reference.slot, Field.REFERENCE_LENGTH, len(reference.tokens))

    def _add_join(self, join: Join) -> None:
        table = self._table
        slot = join.slot
        for role in Role:
            self._granted_pages[slot, role] = 0
        self._fields.update(enumerate(_fields_of(join), table.fields.place(slot)))
        biases = (join.sampling.logit_options or _NO_OPTIONS).logit_bias
        self._stretches[slot] = [
            (table.tokens.place(slot), join.tokens[: table.tokens.width]),
            (table.stop_tokens.place(slot), join.stop_token_ids),
            (table.bias_tokens.place(slot), list(biases)),
            (table.bias_values.place(slot), _float_bits(list(biases.values()))),
        ]

    def _add_feed(self, feed: Feed) -> None:
        tokens = self._table.tokens
        for slot, length, new_tokens in zip(feed.slots, feed.lengths, feed.tokens, strict=True):
            if new_tokens:
                start = length - len(new_tokens)
                fitting = new_tokens[: max(tokens.width - start, 0)]
                self._stretches[slot].append((tokens.place(slot, start), fitting))
                self._set(slot, Field.LENGTH, length)
        for slot, bits in zip(feed.slots, _float_bits(feed.calibrations), strict=False):
            self._set(slot, Field.CALIBRATION, bits)
        if self._is_draft_alone:
            for slot, valid in zip(feed.slots, feed.valid, strict=True):
                self._set(slot, Field.DRAFT_VALID, valid)

    def _set(self, slot: int, field: Field, value: int) -> None:
        self._fields[self._table.fields.place(slot, field)] = value


def no_cells(size: int) -> Cells:
    return np.full((2, size), _PADDING, np.int32)


def _fields_of(join: Join) -> list[int]:
    sampling = join.sampling
    options = sampling.logit_options or _NO_OPTIONS
    floats = {
        Field.CALIBRATION: join.calibration,
        Field.TEMPERATURE: sampling.temperature,
        Field.TOP_P: sampling.top_p,
        Field.MIN_P: sampling.min_p,
        Field.PRESENCE_PENALTY: options.presence_penalty,
        Field.FREQUENCY_PENALTY: options.frequency_penalty,
        Field.REPETITION_PENALTY: options.repetition_penalty,
    }
    key_low, key_high = struct.unpack("<ii", struct.pack("<Q", sampling.key))
    values = {
        Field.LENGTH: len(join.tokens),
        Field.MAX_LENGTH: join.max_length,
        Field.PROMPT_LENGTH: options.prompt_length,
        Field.TOP_K: sampling.top_k,
        Field.KEY_LOW: key_low,
        Field.KEY_HIGH: key_high,
        Field.HAS_OPTIONS: int(sampling.temperature > 0 or sampling.logit_options is not None),
        Field.HAS_PENALTY: int(options.has_penalty),
        Field.MIN_LENGTH: options.prompt_length + options.min_tokens,
        Field.STOP_COUNT: len(join.stop_token_ids),
        Field.BIAS_COUNT: len(options.logit_bias),
        Field.WANTS_LOGPROBS: int(options.logprobs is not None),
        Field.PROCESSES_LOGPROBS: int(options.processes_logprobs),
        Field.ADAPTER: join.adapter,
        Field.POSITION_SHIFT: sum([span.position_shift for span in join.images]),
    }
    values.update(zip(floats, _float_bits(list(floats.values())), strict=True))
    return [values.get(field, 0) for field in Field]


def _float_bits(values: Sequence[float]) -> list[int]:
    return np.array(values, np.float32).view(np.int32).tolist()


def _as_cells(fields: Mapping[int, int], stretches: list[tuple[int, Sequence[int]]]) -> Cells:
    """A stretch's places are worked out by NumPy, since a prompt may be very long."""
    firsts = np.array([first for first, _ in stretches], np.int32)
    sizes = np.array([len(values) for _, values in stretches], np.int32)
    offsets = np.cumsum(sizes) - sizes
    places = np.repeat(firsts - offsets, sizes) + np.arange(sizes.sum())
    values = itertools.chain(fields.values(), *[values for _, values in stretches])
    all_places = np.concatenate([list(fields), places])
    return np.stack([all_places, np.fromiter(values, np.int32, len(all_places))], dtype=np.int32)


def _in_programs(cells: Cells) -> list[Cells]:
    smallest, largest = EDIT_SIZES
    size = smallest if cells.shape[1] <= 4 * smallest else largest
    parts = []
    for first in range(0, cells.shape[1], size):
        part = cells[:, first : first + size]
        padded = no_cells(size)
        padded[:, : part.shape[1]] = part
        parts.append(padded)
    return parts
