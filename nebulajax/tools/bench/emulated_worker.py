"""A worker's process with no model, which sleeps for the times that a profile gives.

It has the real control logic, packs the slot table's edits as a real worker does, and makes real
masks. So all of the host's work is there but the dispatch.
"""

import math
import sys
import threading
import time

import numpy as np

from nebulajax.hardware.cards import Card
from nebulajax.hardware.tuning import tuning_for
from nebulajax.programs.choosing import LEAST_EDITED_SHARE
from nebulajax.programs.round_inputs import pack_drafts
from nebulajax.programs.table_edits import TableEdits
from nebulajax.protocol.messages import Job, Limits, Role, Scored, Workload
from nebulajax.protocol.start import Start
from nebulajax.protocol.steps import Columns
from nebulajax.sampling.masks import words_for
from nebulajax.sched.cost.profile import Profile
from nebulajax.sim.device import FakeSlot
from nebulajax.sim.timed import CHOICE, ModelsByChance, TimedRunner
from nebulajax.text.grammar import Vocabulary
from nebulajax.worker import tasks
from nebulajax.worker.masks import Masks, allows
from nebulajax.worker.process import Process

# A profile has no options, so their time is calculated. A slice of `programs/choosing.py` reads or
# writes its logits about so many times, in so many launches, by what its requests have.
_SLICE_COSTS = {"any": (5, 16), "penalty": (6, 24), "logprobs": (3, 24), "masks": (2, 4)}
_LAUNCH_NS = 2_500
_LOGIT_BYTES = 4


class Emulation(Start, kw_only=True, frozen=True):
    profile: Profile
    acceptance: float
    seed: int
    model_limits: dict[Role, Limits]
    vocabulary: Vocabulary
    # For the time that options take.
    card: Card
    vocab_size: int

    @property
    def limits(self) -> dict[Role, Limits]:
        return self.model_limits


class _MaskedModels(ModelsByChance):
    """Where a mask rules the usual token out, the target chooses the first that is allowed."""

    def __init__(self, start: Emulation, masks: Masks) -> None:
        super().__init__(start.acceptance, start.seed)
        self._masks = masks

    def verify(self, slot: FakeSlot, proposals: list[int]) -> list[int]:
        options = slot.join.sampling.logit_options
        if not (options and options.has_masks):
            return super().verify(slot, proposals)
        masks = self._masks.for_row(slot.join.slot, proposals)
        return [CHOICE if allows(mask, CHOICE) else _first_allowed(mask) for mask in masks.allowed]


class EmulatedRunner:
    def __init__(self, start: Emulation) -> None:
        self._start = start
        self._limits = start.limits.get(Role.TARGET) or start.limits[Role.DRAFT]
        self._edits = TableEdits(start.limits)
        mask_bytes = 4 * words_for(start.vocabulary.size)
        self._masks = Masks(start.vocabulary, mask_bytes, self._limits.slots)
        self._timed = TimedRunner(start.profile, start.limits, _MaskedModels(start, self._masks))
        self._lock = threading.Lock()
        self._gathers = threading.Semaphore(0)

    def __call__(self, task: tasks.Task) -> tasks.Outcome | None:
        if isinstance(task, tasks.Launch):
            self._launch(task)
            return None
        if isinstance(task, tasks.WriteBack):
            self._gathers.acquire()
        with self._lock:
            done = self._timed.perform(time.monotonic_ns(), task)
        if done is None:
            self._gathers.release()
            return None
        end_ns, outcome = done
        _sleep_until(end_ns)
        if isinstance(outcome, tasks.WasRead):
            self._add_logprobs(outcome.columns)
        return outcome

    def _add_logprobs(self, columns: Columns) -> None:
        """They are made up, but the engine must carry them."""
        for slot, tokens in zip(columns.slots, columns.tokens, strict=True):
            options = self._timed.device.slots[slot].join.sampling.logit_options
            if options and options.logprobs is not None and Role.TARGET in self._start.limits:
                likeliest = list(range(CHOICE, CHOICE + options.logprobs))
                scored = Scored(-1.0, 1, likeliest, [-1.0] * options.logprobs)
                columns.scored[slot] = [scored] * len(tokens)

    def _launch(self, launch: tasks.Launch) -> None:
        self._edits.cells_for(launch.changes)
        if launch.feed:
            pack_drafts(launch.feed.drafts, launch.feed.confidences, self._limits)
        is_target = Role.TARGET in self._start.limits
        if is_target:
            self._masks.note(launch.changes)

        launched_ns = time.monotonic_ns()
        has_masks = bool(self._masks.constrained_rows(launch.rows))
        if has_masks:  # They need this round's proposals, which follow the last round and a draft.
            _sleep_until(max(launched_ns, self._timed.device_free_ns) + self._draft_ns(launch))
            self._masks.begin_round()
        with self._lock:
            self._timed.perform(launched_ns, launch)
            for row in self._masks.constrained_rows(launch.rows):
                tokens = self._timed.device.slots[launch.rows[row]].tokens
                self._masks.extend(launch.rows[row], len(tokens), tokens)
            late_ns = max(time.monotonic_ns() - self._timed.device_free_ns, 0) if has_masks else 0
            self._timed.delay_last_round(late_ns + self._options_ns(launch, is_target=is_target))

    def _draft_ns(self, launch: tasks.Launch) -> int:
        if not launch.depths:
            return 0
        workload = Workload(Job.DRAFT, len(launch.depths), max(launch.depths), launch.context)
        return self._start.profile.of(Role.DRAFT).job_ns(workload)

    def _options_ns(self, launch: tasks.Launch, *, is_target: bool) -> int:
        """For the slices of the round's requests that have options."""
        samplings = [self._timed.device.slots[slot].join.sampling for slot in launch.rows]
        options = [sampling.logit_options for sampling in samplings if sampling.logit_options]
        if not options:
            return 0
        card = self._start.card
        size = tuning_for(card.platform).slice_size
        total_ns = 0.0
        penalized = [each for each in options if each.has_penalty]
        if launch.depths and len(penalized) >= LEAST_EDITED_SHARE * len(launch.depths):
            slices = max(launch.depths) * math.ceil(len(penalized) / size)
            total_ns += slices * self._slice_ns(min(size, len(launch.depths)), ["any", "penalty"])
        if is_target:
            kinds = {
                "any": True,
                "penalty": bool(penalized),
                "logprobs": any(each.logprobs is not None for each in options),
                "masks": any(each.has_masks for each in options),
            }
            samples = len(launch.rows) + launch.proposals
            slices = math.ceil(samples * len(options) / len(launch.rows) / size)
            total_ns += slices * self._slice_ns(size, [kind for kind in kinds if kinds[kind]])
            total_ns += 2 * self._pass_ns(samples)  # The round's logits are kept.
        return round(total_ns)

    def _slice_ns(self, size: int, kinds: list[str]) -> float:
        passes, launches = np.sum([_SLICE_COSTS[kind] for kind in kinds], axis=0).tolist()
        return passes * self._pass_ns(size) + launches * _LAUNCH_NS

    def _pass_ns(self, positions: int) -> float:
        """To read or write so many positions' logits."""
        nbytes = positions * self._start.vocab_size * _LOGIT_BYTES
        return nbytes / self._start.card.memory_bytes_per_ns


def _first_allowed(mask: bytes) -> int:
    return int(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").argmax())


def _sleep_until(end_ns: int) -> None:
    time.sleep(max(end_ns - time.monotonic_ns(), 0) / 1e9)


if __name__ == "__main__":
    Process(sys.argv[1:]).serve(Emulation, EmulatedRunner)
