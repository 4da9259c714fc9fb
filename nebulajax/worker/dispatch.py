"""Dispatches a round's programs, one after another, without waiting for the device.

    edit -> catch up -> propose -> select -> forward -> logits -> commit

Only a round with masks waits, for its proposals, and the target's pass runs meanwhile.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nebulajax.kv.host import HostStore, host_slots_of
from nebulajax.kv.pages import Span
from nebulajax.programs.buckets import DraftBucket, TargetBucket
from nebulajax.programs.commit import UNCONSTRAINED, ConstrainedRows
from nebulajax.programs.compiled import CompiledPrograms
from nebulajax.programs.forward import PromptSlice
from nebulajax.programs.image_inputs import VECTORS_A_WRITE, ChunkImages, ImagePlaces
from nebulajax.programs.round_inputs import (
    Drafts,
    pack_chunks,
    pack_drafts,
    pack_guidance,
    pack_slots,
    padded,
)
from nebulajax.programs.round_programs import MASKS_A_WRITE, Key, RoundPrograms
from nebulajax.programs.select import Proposals, Room
from nebulajax.programs.shards import WHOLE
from nebulajax.programs.table_edits import EDIT_SIZES, TableEdits, no_cells
from nebulajax.protocol.messages import LogitOptions, Role
from nebulajax.protocol.steps import Columns, Feed, Guidance, Step
from nebulajax.worker.images import SlotImages
from nebulajax.worker.masks import Masks
from nebulajax.worker.model import DeviceModel
from nebulajax.worker.results import PendingRound, PendingScores
from nebulajax.worker.tasks import Chunk, Launch

_MATCHERS_A_ROW = 8
# Forced tokens are found before the target's pass, while it waits. In a larger round they would
# gain less than that costs.
_MOST_ROWS_TO_FORCE = 8
_FORCED_CHANCE = 0.9  # The model may still spell the same text in other tokens.


class Dispatcher:
    def __init__(
        self,
        programs: RoundPrograms,
        compiled: CompiledPrograms[Key],
        models: Mapping[Role, DeviceModel],
        feature_store: HostStore | None,
    ) -> None:
        """`feature_store` is the target's, as bytes. Without it, a pooled head is given zeros."""
        self._programs = programs
        self._compiled = compiled
        self._models = models
        self._feature_store = feature_store
        self._main = models.get(Role.TARGET) or models[Role.DRAFT]
        self._limits = programs.main.setup.limits
        self._edits = TableEdits(programs.limits)
        self._wants_scores: dict[int, LogitOptions] = {}  # By slot.
        self._unread: PendingRound | None = None  # The last round that was launched, until then.

        self._table = programs.main.zeros(programs.table)
        self._guidance = self._on_device(pack_guidance(Guidance(), self._limits))
        if Role.TARGET in models:
            shapes = programs.final_states, programs.logits, programs.mask_table
            self._states, self._logits, self._mask_table = programs.main.zeros(shapes)
            self._masks = Masks(
                programs.main.setup.vocabulary,
                mask_bytes=4 * self._mask_table.allowed.shape[1],
                most_matchers=_MATCHERS_A_ROW * self._limits.batch_rows,
            )
            self._no_drafts = self._on_device(pack_drafts([], [], self._limits))
            self._no_chunks = self._on_device(pack_chunks([], self._limits))
            self._no_masks = self._on_device(self._unconstrained_rows())
        self._slot_images = SlotImages(programs.main.setup)
        self._images: ChunkImages | None = None  # As for chunks that have only text.
        if images := programs.images:
            places = self._on_device(ImagePlaces.for_text(self._limits))
            self._images = ChunkImages(programs.main.zeros(images.vectors), places)

    def launch(self, launch: Launch) -> PendingRound:
        self._apply(launch.changes)
        pending = PendingRound(list(launch.rows))
        slots = pack_slots(launch.rows, self._limits)
        buckets = self._programs.buckets

        if tokens := launch.chunk_tokens(Role.DRAFT):
            size = self._first_ready("catch up", buckets.for_catching_up(tokens))
            chunks = launch.chunks[Role.DRAFT]
            pending.last_output = self._catch_up(size, chunks, launch.chunk_features)
        drafts = None
        if launch.depths:
            drafting = buckets.for_drafting(len(launch.depths))[0]
            drafts, reach = self._propose(drafting, slots, launch.depths, launch.row_features)
            pending.drafts = drafts, reach

        chunk_tokens = launch.chunk_tokens(Role.TARGET)
        if Role.TARGET in self._models and (launch.rows or chunk_tokens):
            if launch.feed and any(launch.feed.drafts):
                drafts = pack_drafts(launch.feed.drafts, launch.feed.confidences, self._limits)
            holding = buckets.for_pass(len(launch.rows), launch.proposals, chunk_tokens)
            by_tokens = {bucket.tokens: bucket for bucket in holding}
            bucket = by_tokens[self._first_ready("forward", list(by_tokens))]
            sizes = buckets.for_logits(len(launch.rows) + launch.proposals)
            samples = self._first_ready("logits", sizes)
            chunks = launch.chunks.get(Role.TARGET, [])
            self._verify(bucket, samples, slots, drafts, chunks, pending)

        for taken in launch.snapshots:
            self._models[taken.order.role].take_snapshot(taken.order.index, taken.first_page)
        pending.begin_copying()
        self._unread = pending
        return pending

    def read(self, pending: PendingRound) -> Columns:
        """Waits for a launched round. It may be read more than once."""
        columns = pending.read()
        if pending is self._unread:
            self._unread = None
        if lengths := pending.constrained_lengths:
            for slot, tokens in zip(columns.slots, columns.tokens, strict=True):
                if slot in lengths:
                    self._masks.extend(slot, lengths[slot] + len(tokens), tokens)
        return columns

    def warm_up(self, on_progress: Callable[[], None]) -> None:
        """Runs every program, with no rows."""
        buckets = self._programs.buckets
        slots = pack_slots([], self._limits)
        on_progress()
        for size in EDIT_SIZES:
            self._table = self._run(Key("edit", size), self._table, no_cells(size))
        for size in buckets.catch_up:
            jax.block_until_ready(self._catch_up(size, [], []))
            on_progress()
        for drafting in buckets.draft:
            jax.block_until_ready(self._propose(drafting, slots, [], []))
            on_progress()
        for bucket in buckets.target:
            pending = PendingRound([])
            self._verify(bucket, bucket.samples, slots, None, [], pending)
            pending.read()
            on_progress()
        if buckets.target:
            self._masks.warm_up()
            self._write_masks({2 * len(self._mask_table.allowed): b""})
            jax.block_until_ready(self._score_prompt(0, Chunk(0, 0, 1)))
        jax.block_until_ready(self._table)

    def _first_ready(self, kind: str, sizes: Sequence[int]) -> int:
        """The smallest size whose program is compiled, or else the smallest."""
        ready = (size for size in sizes if self._compiled.is_ready(Key(kind, size)))
        return next(ready, min(sizes))

    def _on_device(self, tree: Any) -> Any:
        return jax.device_put(tree, self._programs.main.shards.sharding(WHOLE))

    def _run(self, key: Key, *arguments: Any) -> Any:
        program = self._compiled.get(key)
        with self._main.cache.lent():  # So that all of a target's devices take one order.
            return program(*arguments)

    def _apply(self, changes: Sequence[Step | Feed]) -> None:
        if not changes:
            return
        for cells in self._edits.cells_for(changes):
            self._table = self._run(Key("edit", cells.shape[1]), self._table, cells)
        if Role.TARGET in self._models:
            self._masks.note(changes)
        if self._images:
            self._slot_images.note(changes)
        for change in changes:
            if isinstance(change, Feed):
                continue
            if change.guidance:
                self._guidance = self._on_device(pack_guidance(change.guidance, self._limits))
            for join in change.joins:
                options = join.sampling.logit_options
                self._wants_scores.pop(join.slot, None)
                if options and (options.logprobs, options.prompt_logprobs) != (None, None):
                    self._wants_scores[join.slot] = options

    # The draft.

    def _catch_up(self, size: int, chunks: Sequence[Chunk], spans: Sequence[Span]) -> Any:
        packed = pack_chunks(chunks, self._programs.limits[Role.DRAFT])
        return self._run_draft(Key("catch up", size), size, spans, packed)

    def _propose(
        self, bucket: DraftBucket, slots: np.ndarray, depths: Sequence[int], spans: Sequence[Span]
    ) -> tuple[Drafts, jax.Array]:
        tokens = bucket.rows * self._programs.limits[Role.DRAFT].catch_up
        inputs = slots, padded(depths, len(slots)), self._guidance
        drafts, reach = self._run_draft(Key("propose", bucket.rows), tokens, spans, *inputs)
        return drafts, reach

    def _run_draft(self, key: Key, tokens: int, spans: Sequence[Span], *inputs: Any) -> list[Any]:
        """`spans` are where a pooled head's features lie. Returns what follows the table."""
        draft = self._models[Role.DRAFT]
        target = self._models.get(Role.TARGET)
        with contextlib.ExitStack() as stack:
            target_layers = stack.enter_context(target.cache.lent()) if target else None
            features = self._programs.features(tokens, target_layers)
            if spans and self._feature_store:
                self._read_features(self._feature_store, spans, features.given)
            layers = target_layers
            if layers is None or draft.programs.setup.limits.has_kv:
                layers = stack.enter_context(draft.cache.lent())
            layers[:], self._table, *results = self._compiled.get(key)(
                draft.weights, layers, features, self._table, *inputs
            )
        return results

    def _read_features(self, store: HostStore, spans: Sequence[Span], out: Any) -> None:
        source = self._models[Role.DRAFT].programs.setup.source
        assert source is not None
        part = slice(source.first_byte, source.first_byte + out[0].nbytes)
        found = store.read_part(host_slots_of(spans), part)
        out[: len(found)] = found.view(source.dtype)

    # The target.

    def _verify(
        self,
        bucket: TargetBucket,
        samples: int,
        slots: np.ndarray,
        drafts: Drafts | None,
        chunks: Sequence[Chunk],
        pending: PendingRound,
    ) -> None:
        """Selects, forwards and commits, and fills `pending` in. `samples` is the logits' size."""
        target = self._main
        chunk_tokens = sum([chunk.size for chunk in chunks])
        spare_tokens = min(samples, bucket.tokens - chunk_tokens) - len(pending.slots)
        room: Any = np.int32(spare_tokens), np.int32(chunk_tokens)
        constrained_rows = self._masks.constrained_rows(pending.slots)
        forced = self._forced_tokens(constrained_rows, pending.slots)
        inputs = slots, drafts or self._no_drafts, forced, self._guidance, Room(*room)
        self._table, proposals = self._run(Key("select"), self._table, *inputs)
        if constrained_rows:
            for array in _needed_for_masks(proposals):
                array.copy_to_host_async()

        packed = pack_chunks(chunks, self._limits) if chunks else self._no_chunks
        images = self._images_of(chunks)
        with target.cache.lent() as layers:
            layers[:], self._states = self._compiled.get(Key("forward", bucket.tokens))(
                target.weights, layers, self._states, self._table, proposals, packed, images
            )
        given = target.weights, self._logits, self._states.rows, self._table, proposals
        self._logits, argmax = self._run(Key("logits", samples), *given)
        if self._wants_scores:
            self._ask_for_scores(chunks, pending)

        masks = (
            self._make_masks(constrained_rows, proposals, pending)
            if constrained_rows
            else self._no_masks
        )
        judged = proposals, self._logits, argmax, self._mask_table, masks
        self._table, pending.committed = self._run(Key("commit"), self._table, *judged)

    def _images_of(self, chunks: Sequence[Chunk]) -> ChunkImages | None:
        """Writes their vectors to the device."""
        if not (self._images and self._slot_images.concerns(chunks)):
            return self._images
        places, writes = self._slot_images.pack(chunks)
        vectors = self._images.vectors
        for count, some in enumerate(writes):
            first = np.int32(count * VECTORS_A_WRITE)
            vectors = self._run(Key("write vectors"), vectors, first, some)
        self._images = self._images._replace(vectors=vectors)
        return ChunkImages(vectors, places)

    def _forced_tokens(self, constrained_rows: list[int], slots: list[int]) -> Drafts:
        """What the rows' grammars leave no choice about. It waits for the last round's tokens."""
        limits = self._limits
        if not (constrained_rows and limits.lookup_depth and len(slots) <= _MOST_ROWS_TO_FORCE):
            return self._no_drafts
        if self._unread:
            self.read(self._unread)
        self._masks.begin_round()
        forced: list[list[int]] = [[] for _ in slots]
        for row in constrained_rows:
            forced[row] = self._masks.forced(slots[row], limits.depth)
        return pack_drafts(forced, [[_FORCED_CHANCE] * len(tokens) for tokens in forced], limits)

    def _ask_for_scores(self, chunks: Sequence[Chunk], pending: PendingRound) -> None:
        for row, slot in enumerate(pending.slots):
            options = self._wants_scores.get(slot)
            if options and options.logprobs is not None:
                pending.tops[row] = options.logprobs
        offset = 0
        for chunk in chunks:
            options = self._wants_scores.get(chunk.slot)
            is_prompt = options and chunk.start < options.prompt_length
            if options and is_prompt and options.prompt_logprobs is not None:
                slices = self._score_prompt(offset, chunk)
                pending.prompt_scores.append(PendingScores(*chunk, options.prompt_logprobs, slices))
            offset += chunk.size

    def _score_prompt(self, offset: int, chunk: Chunk) -> list[Any]:
        """Scores the token after each of a chunk's, whose states begin at `offset`."""
        size = self._programs.tuning.scoring_tokens
        slices = []
        for first in range(0, chunk.size, size):
            places = range(first, min(first + size, chunk.size))
            part = PromptSlice(
                sources=padded([offset + place for place in places], size),
                slots=padded([], size, fill=chunk.slot),
                positions=padded([chunk.start + place + 1 for place in places], size),
            )
            inputs = self._main.weights, self._table, self._states.chunks, part
            slices.append(self._run(Key("score prompt"), *inputs))
        return slices

    def _unconstrained_rows(self) -> Any:
        rows = self._limits.batch_rows
        return ConstrainedRows(
            counts=padded([], rows, fill=UNCONSTRAINED), may_call=padded([], rows)
        )

    def _make_masks(
        self, rows: list[int], proposals: Proposals, pending: PendingRound
    ) -> ConstrainedRows:
        """Waits for the round's proposals, and writes the masks of `rows` to the device."""
        is_live, lengths, counts, nearby_tokens = map(np.asarray, _needed_for_masks(proposals))
        width = self._limits.most_proposals + 1
        first_call_mask = len(self._mask_table.allowed)
        constrained = self._unconstrained_rows()
        by_index: dict[int, bytes] = {}
        self._masks.begin_round()
        for row in rows:
            if not is_live[row]:
                continue
            nearby = nearby_tokens[row].tolist()
            proposed = nearby[width : width + counts[row]]
            slot = pending.slots[row]
            pending.constrained_lengths[slot] = int(lengths[row])
            # The last round may not have been read yet.
            self._masks.extend(slot, int(lengths[row]), nearby[:width])
            masks = self._masks.for_row(slot, proposed)
            constrained.counts[row] = len(masks.allowed)
            constrained.may_call[row] = any(map(any, masks.calls))
            by_index.update(enumerate(masks.allowed, row * width))
            if constrained.may_call[row]:
                by_index.update(enumerate(masks.calls, first_call_mask + row * width))
            if masks.error:
                pending.errors[row] = proposed[: len(masks.allowed)], masks.error
        self._write_masks(by_index)
        return constrained

    def _write_masks(self, by_index: Mapping[int, bytes]) -> None:
        size, words = self._mask_table.allowed.shape
        indexes = list(by_index)
        for first in range(0, len(indexes), MASKS_A_WRITE):
            part = indexes[first : first + MASKS_A_WRITE]
            joined = b"".join([by_index[index][: 4 * words] for index in part])
            bits = np.frombuffer(joined.ljust(MASKS_A_WRITE * 4 * words, b"\0"), np.uint32)
            inputs = padded(part, MASKS_A_WRITE, fill=2 * size), bits.reshape(-1, words)
            self._mask_table = self._run(Key("write masks"), self._mask_table, *inputs)


def _needed_for_masks(proposals: Proposals) -> tuple[jax.Array, ...]:
    return proposals.is_live, proposals.lengths, proposals.counts, proposals.nearby_tokens
