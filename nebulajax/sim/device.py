"""A device's slots and rounds in plain Python: the simulator's, the emulator's and the faults'.

It does what `programs/` does, a row at a time. What the models choose is left to a `Models`.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.protocol.images import keyed_tokens
from nebulajax.protocol.messages import NOT_FINITE, Limits, Role
from nebulajax.protocol.steps import (
    HIGHEST_CHANCE,
    LONGEST_MATCH,
    SURE_CHANCE,
    Columns,
    Feed,
    Guidance,
    Join,
    Step,
    Verdicts,
)
from nebulajax.worker.tasks import Launch

CONFIDENCE = 0.6  # Of any draft, whatever its acceptance, which must be learned as in earnest.

_SHORTEST_MATCH = 2
_LEARNING_RATE = 0.1
_CALIBRATION_LIMIT = 3.0


class FakeSlot:
    def __init__(self, join: Join) -> None:
        self.join = join
        self.tokens = list(join.tokens)
        self.vectors: dict[int, bytes] = {}  # By the start of an image.
        self.stop_tokens = {NOT_FINITE, *join.stop_token_ids}
        self.max_length = join.max_length  # 0 once it has ended.
        self.calibration = join.calibration
        self.draft_valid = 0
        self.reference: list[int] = []
        self.pages: dict[Role, list[int]] = {role: [] for role in Role}
        self.capacity = dict.fromkeys(Role, 0)

    @property
    def keyed_tokens(self) -> list[int]:
        return keyed_tokens(self.tokens, self.join.images)


class Models(Protocol):
    def read(self, role: Role, slot: FakeSlot, start: int, end: int) -> None:
        """Makes one model's KV for some committed positions."""

    def draft(self, slot: FakeSlot, start: int, count: int) -> list[int]:
        """Reads from `start` on, and proposes `count` tokens."""

    def verify(self, slot: FakeSlot, proposals: list[int]) -> list[int]:
        """The target's choices after the last token and each proposal, as far as it has masks."""


@dataclasses.dataclass(slots=True)
class _Row:
    slot: FakeSlot
    draft: list[int]
    proposals: list[int]
    exponent: float
    survivals: list[float] = dataclasses.field(default_factory=list)  # Of its proposals.
    looked_up: list[int] = dataclasses.field(default_factory=list)
    match_length: int = 0


class FakeDevice:
    def __init__(self, limits: Mapping[Role, Limits], models: Models) -> None:
        self.slots: dict[int, FakeSlot] = {}
        self._limits = limits
        self._models = models
        self._guidance = Guidance()
        self._round_ns: list[float] = []

    def apply(self, changes: Iterable[Step | Feed]) -> None:
        for change in changes:
            if isinstance(change, Step):
                self._apply_step(change)
            else:
                self._apply_feed(change)

    def run(self, launch: Launch) -> Columns:
        """One round, once its changes have been applied."""
        for number, start, size in launch.chunks.get(Role.DRAFT, ()):
            slot = self.slots[number]
            slot.draft_valid = min(start + size, len(slot.tokens) - 1)
            self._models.read(Role.DRAFT, slot, start, slot.draft_valid)
        slots = [self.slots[number] for number in launch.rows]
        drafts = list(map(self._propose, slots, launch.depths))
        if Role.TARGET not in self._limits:
            return Columns(
                slots=list(launch.rows),
                tokens=drafts,
                draft_valid=[slot.draft_valid for slot in slots],
                drafted=[len(draft) for draft in drafts],
                confidences=[[CONFIDENCE] * len(draft) for draft in drafts],
            )

        rows = self._select(slots, launch.feed.drafts if launch.feed else drafts, launch)
        for number, start, size in launch.chunks.get(Role.TARGET, ()):
            self._models.read(Role.TARGET, self.slots[number], start, start + size)
        return self._commit(rows)

    def _apply_step(self, step: Step) -> None:
        for join in step.joins:
            self.slots[join.slot] = FakeSlot(join)
        for grant in step.grants:
            slot = self.slots[grant.slot]
            slot.pages[grant.role] += grant.device_pages
            slot.capacity[grant.role] += len(grant.device_pages) * PAGE_TOKENS
        for restore in step.restores:
            if restore.role is Role.DRAFT:
                self.slots[restore.slot].draft_valid = restore.next_to_read
        for reference in step.references:
            self.slots[reference.slot].reference = reference.tokens
        for sent in step.vectors:
            self.slots[sent.slot].vectors[sent.start] = sent.vectors
        if step.guidance:
            self._guidance = step.guidance
            self._round_ns = []
            if known_ns := step.guidance.round_ns:
                sizes = range(self._limits[Role.TARGET].round_tokens + 1)
                self._round_ns = np.interp(sizes, list(known_ns), list(known_ns.values())).tolist()

    def _apply_feed(self, feed: Feed) -> None:
        slots = [self.slots[number] for number in feed.slots]
        for slot, length, tokens in zip(slots, feed.lengths, feed.tokens, strict=True):
            slot.tokens += tokens
            assert len(slot.tokens) == length, "a slot has missed some tokens"
        for slot, calibration in zip(slots, feed.calibrations, strict=False):
            slot.calibration = calibration
        if Role.TARGET not in self._limits:
            for slot, valid in zip(slots, feed.valid, strict=True):
                slot.draft_valid = valid

    def _propose(self, slot: FakeSlot, depth: int) -> list[int]:
        limits = self._limits[Role.DRAFT]
        length = len(slot.tokens)
        capacity = slot.capacity[Role.DRAFT if limits.has_kv else Role.TARGET]
        valid = slot.draft_valid if limits.has_kv else length - 1
        longest = min(slot.max_length - 1, capacity + 1, limits.context + 1)
        count = min(depth, longest - length)
        if count <= 0 or length - valid > limits.catch_up or length <= limits.lag:
            return []
        if self._is_lookup_sure(slot):
            return []
        if floor := self._guidance.draft_floor:
            chance = CONFIDENCE ** math.exp(self._guidance.calibration + slot.calibration)
            while chance ** (count - 1) < floor:
                count -= 1
        end = length - limits.lag
        draft = self._models.draft(slot, min(valid, end - 1), count)
        if limits.has_kv:
            slot.draft_valid = end if limits.lag else end + count - 1
        return draft

    def _is_lookup_sure(self, slot: FakeSlot) -> bool:
        target = self._limits.get(Role.TARGET)
        if not (target and target.lookup_depth and self._round_ns):
            return False
        _, length = look_up(slot.tokens, slot.reference, 1)
        return length > 0 and self._guidance.lookup_chances[length] >= SURE_CHANCE

    def _select(self, slots: list[FakeSlot], drafts: list[list[int]], launch: Launch) -> list[_Row]:
        limits = self._limits[Role.TARGET]
        target = Role.TARGET
        rows = []
        for slot, draft in itertools.zip_longest(slots, drafts):
            room = min(slot.max_length - 1, slot.capacity[target]) - len(slot.tokens)
            if room < 0:
                continue
            draft = draft[:room] if draft else []
            row = _Row(slot, draft, draft, math.exp(self._guidance.calibration + slot.calibration))
            if self._round_ns or limits.lookup_depth:
                row.survivals = _survivals([CONFIDENCE**row.exponent] * len(draft))
            if limits.lookup_depth:
                self._add_lookup(row, min(room, limits.most_proposals))
            rows.append(row)
        if self._round_ns:
            self._keep_likeliest(rows, launch)
        proposals = sum([len(row.proposals) for row in rows])
        assert proposals <= launch.proposals, "a bucket is too small"
        return rows

    def _add_lookup(self, row: _Row, most: int) -> None:
        def chances(match_length: int, count: int) -> list[float]:
            rates = self._guidance.lookup_chances
            lengths = range(match_length, match_length + count)
            return [min(rates[min(length, LONGEST_MATCH)], HIGHEST_CHANCE) for length in lengths]

        tokens = row.slot.tokens
        reference = row.slot.reference
        row.looked_up, row.match_length = look_up(tokens, reference, most)
        alone = _survivals(chances(row.match_length, len(row.looked_up)))
        if row.draft:
            extension, length = look_up(tokens + row.draft, reference, most - len(row.draft))
            drafted = [CONFIDENCE**row.exponent] * len(row.draft)
            row.survivals = _survivals(drafted + chances(length, len(extension)))
            row.proposals = row.draft + extension
        if sum(alone) > sum(row.survivals):
            row.survivals = alone
            row.proposals = row.looked_up

    def _keep_likeliest(self, rows: list[_Row], launch: Launch) -> None:
        ranked = sorted(
            [(-chance, index) for index, row in enumerate(rows) for chance in row.survivals]
        )[: launch.proposals]
        gains = [-negated_chance for negated_chance, _ in ranked]
        expected_tokens = itertools.accumulate(gains, initial=float(len(rows)))
        first = len(rows) + launch.chunk_tokens(Role.TARGET)
        chunk_ns = self._round_ns[first] - self._round_ns[len(rows)]
        round_ns = [ns - chunk_ns for ns in self._round_ns[first : first + len(ranked) + 1]]
        rates = list(map(operator.truediv, expected_tokens, round_ns))
        counts = [0] * len(rows)
        for _, index in ranked[: rates.index(max(rates))]:
            counts[index] += 1
        for row, count in zip(rows, counts, strict=True):
            row.proposals = row.proposals[:count]

    def _commit(self, rows: list[_Row]) -> Columns:
        has_draft = Role.DRAFT in self._limits
        slots, committed, draft_valid, accepted_counts, ended = [], [], [], [], []
        draft_hits = []
        draft_misses = 0
        overconfidence = 0.0
        lookup_tries = [0] * (LONGEST_MATCH + 1)
        lookup_hits = [0] * (LONGEST_MATCH + 1)
        for row in rows:
            slot = row.slot
            length = len(slot.tokens)
            chosen = self._models.verify(slot, row.proposals)
            accepted = _common_length(row.proposals, chosen[:-1])
            tokens = chosen[: accepted + 1]
            has_stopped = not slot.stop_tokens.isdisjoint(tokens)
            if has_stopped:
                del tokens[[token in slot.stop_tokens for token in tokens].index(True) + 1 :]
            slot.tokens += tokens
            if has_stopped or len(slot.tokens) == slot.max_length:
                slot.max_length = 0
                ended.append(slot.join.slot)

            hits = _common_length(row.draft, tokens)
            draft_hits.append(hits)
            if tries := min(hits + 1, len(row.draft), len(tokens)):
                error = tries * CONFIDENCE**row.exponent - hits
                calibration = slot.calibration + _LEARNING_RATE * error
                slot.calibration = max(-_CALIBRATION_LIMIT, min(calibration, _CALIBRATION_LIMIT))
                overconfidence += error
                draft_misses += tries - hits
            if row.looked_up:
                _judge_lookup(row, tokens, lookup_tries, lookup_hits)
            valid = min(length + hits, len(slot.tokens) - 1)
            slot.draft_valid = min(valid, slot.draft_valid) if has_draft else valid

            slots.append(slot.join.slot)
            committed.append(tokens)
            draft_valid.append(slot.draft_valid)
            accepted_counts.append(accepted)
        lookup = (lookup_tries, lookup_hits) if any(lookup_tries) else ()
        return Columns(
            slots=slots,
            tokens=committed,
            draft_valid=draft_valid,
            drafted=[len(row.draft) for row in rows],
            draft_hits=draft_hits,
            proposed=[len(row.proposals) for row in rows],
            accepted=accepted_counts,
            calibrations=[row.slot.calibration for row in rows],
            verdicts=Verdicts(sum(draft_hits), draft_misses, overconfidence, *lookup),
            ended=ended,
        )


def look_up(tokens: list[int], reference: list[int], count: int) -> tuple[list[int], int]:
    """Up to `count` tokens that follow the ending's longest and latest match, and its length."""
    ending = "".join(map(chr, tokens[-LONGEST_MATCH:]))
    length, follows = _search(tokens, ending)
    other_length, other_follows = _search(reference, ending)
    if other_length > length:
        return reference[other_follows : other_follows + count], other_length
    if not length:
        return [], 0
    return list(itertools.islice(itertools.cycle(tokens[follows:]), count)), length


def _search(tokens: list[int], ending: str) -> tuple[int, int]:
    """The length of the best match that some token follows, and where it ends."""
    text = "".join(map(chr, tokens))
    length = 0
    follows = len(text) - 1
    for trial in range(_SHORTEST_MATCH, len(ending) + 1):
        start = text.rfind(ending[-trial:], 0, follows)
        if start < 0:
            break
        length = trial
        follows = start + trial
    return length, follows


def _judge_lookup(row: _Row, committed: list[int], tries: list[int], hits: list[int]) -> None:
    for place, (guess, truth) in enumerate(zip(row.looked_up, committed, strict=False)):
        length = min(row.match_length + place, LONGEST_MATCH)
        tries[length] += 1
        if guess != truth:
            return
        hits[length] += 1


def _survivals(chances: list[float]) -> list[float]:
    return list(itertools.accumulate(chances, operator.mul))


def _common_length(first: list[int], second: list[int]) -> int:
    """How many tokens both lists begin with."""
    length = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        length += 1
    return length
