"""All the programs of a worker's rounds: what each takes, and its compiling.

A round is `edit`, then a draft's `catch_up` and `propose`, then a target's `select`, `forward`,
`logits` and `commit`. A worker has those of the models that it holds, the same in any mode.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from nebulajax.hardware.tuning import tuning_for
from nebulajax.kv.device import Layers
from nebulajax.programs import commit, forward, image_inputs, propose, select
from nebulajax.programs.buckets import Buckets, DraftBucket, TargetBucket
from nebulajax.programs.choosing import Chooser
from nebulajax.programs.compiling import Programs, Recipe
from nebulajax.programs.round_inputs import (
    pack_chunks,
    pack_drafts,
    pack_guidance,
    pack_slots,
    padded,
)
from nebulajax.programs.shards import STACKED, WHOLE
from nebulajax.programs.slot_table import SlotTable, edit_table, table_shapes
from nebulajax.programs.table_edits import EDIT_SIZES, no_cells
from nebulajax.protocol.messages import Role
from nebulajax.protocol.steps import Guidance
from nebulajax.sampling import choice
from nebulajax.sampling.masks import words_for

MASKS_A_WRITE = 8


class Key(NamedTuple):
    """Names one program."""

    kind: str
    size: int = 0  # If the kind has several.


class RoundPrograms:
    def __init__(self, models: Mapping[Role, Programs]) -> None:
        self.models = models
        # The target, or else a pool's draft. Programs that have no weights go by its devices.
        self.main = models.get(Role.TARGET) or models[Role.DRAFT]
        self.limits = {role: model.setup.limits for role, model in models.items()}
        self.tuning = tuning_for(self.main.setup.card.platform)
        self.table = self._outline(table_shapes(self.limits))
        self.buckets = Buckets(self.tuning, self.limits)

    @property
    def final_states(self) -> forward.FinalStates:
        setup = self.main.setup
        size = setup.weights.spec.hidden_size
        counts = (setup.limits.verify_tokens, setup.limits.prefill_tokens)
        shapes: Any = [jax.ShapeDtypeStruct((count, size), setup.dtype) for count in counts]
        return self._outline(forward.FinalStates(*shapes))

    @property
    def logits(self) -> jax.ShapeDtypeStruct:
        shape = (self.limits[Role.TARGET].verify_tokens, self._vocab)
        return self._outline(jax.ShapeDtypeStruct(shape, np.float32))

    @property
    def mask_table(self) -> commit.MaskTable:
        limits = self.limits[Role.TARGET]
        shape = (limits.batch_rows * (limits.most_proposals + 1), words_for(self._vocab))
        array = self._outline(jax.ShapeDtypeStruct(shape, np.uint32))
        return commit.MaskTable(array, array)

    @property
    def images(self) -> image_inputs.ChunkImages | None:
        """None unless it has a target that sees."""
        setup = self.main.setup
        if not (setup.role is Role.TARGET and setup.weights.spec.images):
            return None
        vectors: Any = image_inputs.vectors_shape(setup.weights.spec, setup.limits, setup.dtype)
        places = image_inputs.ImagePlaces.for_text(setup.limits)
        return self._outline(image_inputs.ChunkImages(vectors, places))

    def recipes(self) -> dict[Key, Recipe]:
        """Every program, the largest of each kind last."""
        recipes = {}

        def add(kind: str, size: int, trace: Callable[[], Any], facts: Any = None) -> None:
            recipes[Key(kind, size)] = Recipe((kind, size, self._facts, facts), trace)

        for size in EDIT_SIZES:
            add("edit", size, functools.partial(self._trace_edit, size))
        for size in self.buckets.catch_up:
            add("catch up", size, functools.partial(self._trace_catch_up, size), self._draft_facts)
        for drafting in self.buckets.draft:
            trace = functools.partial(self._trace_propose, drafting)
            add("propose", drafting.rows, trace, self._draft_facts)
        main = self.main
        for bucket in self.buckets.target:
            add(
                "forward", bucket.tokens, functools.partial(self._trace_forward, bucket), main.facts
            )
        for size in self.buckets.logits:
            add("logits", size, functools.partial(self._trace_logits, size), main.facts)
        if self.buckets.target:
            add("select", 0, self._trace_select)
            add("commit", 0, self._trace_commit)
            add("write masks", 0, self._trace_write_masks)
            add("score prompt", 0, self._trace_score_prompt, main.facts)
        if images := self.images:
            trace = functools.partial(self._trace_write_vectors, images.vectors)
            add("write vectors", 0, trace, main.facts)
        return recipes

    @property
    def first_keys(self) -> list[Key]:
        """The programs that one request needs for its first token, the slowest to compile first.

        Smaller rounds can take their buckets, until their own are there.
        """
        edits = [Key("edit", size) for size in EDIT_SIZES]
        if not self.buckets.target:
            return self.first_draft_keys + edits
        bucket = self.buckets.for_pass(1, 0, self.limits[Role.TARGET].prefill_tokens)[0]
        passing = [Key("forward", bucket.tokens), Key("logits", self.buckets.logits[0])]
        return [Key("commit"), Key("select"), *passing, *edits]

    @property
    def first_draft_keys(self) -> list[Key]:
        """Those that it needs to be drafted for."""
        proposing = [Key("propose", bucket.rows) for bucket in self.buckets.draft[:1]]
        return proposing + [Key("catch up", size) for size in self.buckets.catch_up[-1:]]

    def features(self, tokens: int, target_layers: Layers | None) -> propose.Features:
        """What the draft is given for so many tokens. In a pool they have yet to be filled in."""
        setup = self.models[Role.DRAFT].setup
        if setup.source is None:
            return propose.Features()
        if target_layers is not None:
            rows = self.models[Role.TARGET].setup.weights.spec.feature_rows
            return propose.Features(stores=target_layers[-rows:])
        given: Any = np.zeros((tokens, setup.weights.spec.hidden_size), setup.source.dtype)
        return propose.Features(given=given)

    @property
    def _vocab(self) -> int:
        return self.main.setup.weights.spec.vocab_size

    @property
    def _draft_facts(self) -> list[Any]:
        draft = self.models[Role.DRAFT]
        reads_targets_cache = draft.setup.source is not None or not draft.setup.limits.has_kv
        return [model.facts for model in (self.models.values() if reads_targets_cache else [draft])]

    @property
    def _facts(self) -> tuple[Any, ...]:
        """What every program depends on. Models of one shape share those with no weights."""
        sizes = [
            (
                role,
                limits.batch_rows,
                limits.depth,
                limits.lookup_depth,
                limits.prefill_tokens,
                limits.lag,
                limits.has_kv,
            )
            for role, limits in self.limits.items()
        ]
        return sizes, table_shapes(self.limits), self._vocab, self.main.device_facts

    def _outline(self, tree: Any) -> Any:
        return self.main.shards.outline(tree, WHOLE)

    def _trace_whole(self, program: Callable[..., Any], *inputs: Any) -> jax.stages.Traced:
        """For a program with no weights, alike on all devices. It consumes its first input."""
        spread = self.main.shards.spread(program, WHOLE, WHOLE)
        return jax.jit(spread, donate_argnums=0).trace(*self._outline(inputs))

    def _trace_edit(self, size: int) -> jax.stages.Traced:
        return self._trace_whole(edit_table, self.table, no_cells(size))

    # A draft is never spread over devices. Its programs take its weights, its cache, its features
    # and the table, and then their own inputs.

    def _trace_draft(
        self, program: Callable[..., Any], tokens: int, *inputs: Any
    ) -> jax.stages.Traced:
        model = self.models[Role.DRAFT]
        limits = model.setup.limits
        looks_up = self.main.setup.limits.lookup_depth > 0

        def run(weights: list[Array], layers: Layers, features: Any, *rest: Any) -> Any:
            decoder = model.model(weights)
            draft = propose.Draft(decoder, layers, model.kernels, limits, features, looks_up)
            return program(draft, *rest)

        target = self.models.get(Role.TARGET)
        features = self._outline(self.features(tokens, target.cache if target else None))
        cache = model.cache if limits.has_kv else self.main.cache
        arguments = (model.weights, cache, features, self.table, *self._outline(inputs))
        return jax.jit(run, donate_argnums=(1, 3)).trace(*arguments)

    def _trace_catch_up(self, size: int) -> jax.stages.Traced:
        program = functools.partial(propose.catch_up, size=size)
        return self._trace_draft(program, size, pack_chunks([], self.limits[Role.DRAFT]))

    def _trace_propose(self, bucket: DraftBucket) -> jax.stages.Traced:
        limits = self.limits[Role.DRAFT]
        program = functools.partial(propose.propose, bucket=bucket)
        slots = pack_slots([], limits)
        guidance = pack_guidance(Guidance(), self.main.setup.limits)
        return self._trace_draft(program, bucket.rows * limits.catch_up, slots, slots, guidance)

    # A target's.

    def _trace_select(self) -> jax.stages.Traced:
        limits = self.limits[Role.TARGET]
        zero: Any = np.int32(0)
        return self._trace_whole(
            functools.partial(select.select, limits=limits, platform=self.main.kernels.platform),
            self.table,
            pack_slots([], limits),
            pack_drafts([], [], limits),
            pack_drafts([], [], limits),
            pack_guidance(Guidance(), limits),
            select.Room(zero, zero),
        )

    @functools.cached_property
    def _proposals(self) -> select.Proposals:
        _, proposals = self._trace_select().out_info
        return self._outline(proposals)

    def _trace_forward(self, bucket: TargetBucket) -> jax.stages.Traced:
        model = self.main
        limits = model.setup.limits

        def program(weights: list[Array], layers: Layers, *inputs: Any) -> Any:
            target = forward.Target(model.model(weights), layers, model.kernels, limits)
            states, table, proposals, chunks, images = inputs
            return forward.forward(target, states, table, proposals, chunks, images, bucket)

        chunks = self._outline(pack_chunks([], limits))
        inputs = (self.final_states, self.table, self._proposals, chunks, self.images)
        layouts = (STACKED, STACKED, *[WHOLE] * len(inputs))
        spread = model.shards.spread(program, layouts, (STACKED, WHOLE))
        return jax.jit(spread, donate_argnums=(1, 2)).trace(model.weights, model.cache, *inputs)

    def _trace_logits(self, size: int) -> jax.stages.Traced:
        model = self.main

        def program(weights: list[Array], *inputs: Any) -> Any:
            old, hidden, table, proposals = inputs
            decoder = model.model(weights)
            return forward.row_logits(decoder, model.kernels, old, hidden, table, proposals, size)

        inputs = (self.logits, self.final_states.rows, self.table, self._proposals)
        spread = model.shards.spread(program, (STACKED, *[WHOLE] * len(inputs)), WHOLE)
        return jax.jit(spread, donate_argnums=1).trace(model.weights, *inputs)

    def _trace_commit(self) -> jax.stages.Traced:
        limits = self.limits[Role.TARGET]
        slice_size = min(self.tuning.slice_size, limits.verify_tokens)

        def program(table: SlotTable, *inputs: Any) -> Any:
            return commit.commit(Chooser(table, self.main.kernels, slice_size), *inputs)

        argmax = jax.eval_shape(choice.argmax, self.logits)
        constrained_rows = commit.ConstrainedRows(*[padded([], limits.batch_rows)] * 2)
        inputs = (self._proposals, self.logits, argmax, self.mask_table, constrained_rows)
        return self._trace_whole(program, self.table, *inputs)

    def _trace_write_masks(self) -> jax.stages.Traced:
        bits = jax.ShapeDtypeStruct((MASKS_A_WRITE, words_for(self._vocab)), np.uint32)
        return self._trace_whole(
            commit.write_masks, self.mask_table, padded([], MASKS_A_WRITE), bits
        )

    def _trace_write_vectors(self, vectors: Any) -> jax.stages.Traced:
        some = jax.ShapeDtypeStruct((image_inputs.VECTORS_A_WRITE, vectors.shape[1]), vectors.dtype)
        return self._trace_whole(image_inputs.write_vectors, vectors, np.int32(0), some)

    def _trace_score_prompt(self) -> jax.stages.Traced:
        model = self.main

        def program(weights: list[Array], *rest: Any) -> Any:
            return forward.score_prompt(model.model(weights), model.kernels, *rest)

        hidden = self.final_states.chunks
        part = forward.PromptSlice(*[padded([], self.tuning.scoring_tokens)] * 3)
        spread = model.shards.spread(program, (STACKED, WHOLE, WHOLE, WHOLE), WHOLE)
        return jax.jit(spread).trace(model.weights, self.table, *self._outline((hidden, part)))
