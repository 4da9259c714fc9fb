"""Properties of a round's compiled programs themselves."""

import functools
import random

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

from nebulajax.hardware.cards import CPU
from nebulajax.kv import device
from nebulajax.kv.host import create_store
from nebulajax.kv.transfer import RestoreChunk
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.programs.compiling import Programs
from nebulajax.programs.drafters.lookup import look_up
from nebulajax.programs.round_inputs import pack_drafts, pack_guidance, pack_slots
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.programs.select import Room, select
from nebulajax.programs.slot_table import edit_table, table_shapes
from nebulajax.programs.table_edits import TableEdits
from nebulajax.protocol.messages import Limits, Role, Sampling
from nebulajax.protocol.start import Setup
from nebulajax.protocol.steps import LONGEST_MATCH, Feed, Grant, Guidance, Join, Reference, Step
from nebulajax.sim import device as fake
from nebulajax.tools.check.compiler import examine
from nebulajax.worker import tasks
from nebulajax.worker.runner import DeviceRunner

SIZES = {"batch_rows": 4, "shared_rows": 8, "slots": 8, "prefill_tokens": 64, "depth": 4}
LIMITS = Limits(**SIZES, pages=5, context=256)
WEIGHTS = open_checkpoint("random:tiny-draft").weights


def setup_for(role, dtype="float32", kernels="auto", **limits):
    limits = msgspec.structs.replace(LIMITS, **limits)
    fixed = {"weights": WEIGHTS, "card": CPU, "host_pages": 1}
    return Setup(role=role, kernels=kernels, dtype=dtype, limits=limits, **fixed)


def joining(texts, role, pages, max_length=10_000):
    joins = [Join(slot, text, max_length, Sampling(), []) for slot, text in enumerate(texts)]
    return Step(1, 0, joins, [Grant(slot, role, own, own) for slot, own in enumerate(pages)])


def table_with(limits, changes):
    table = device.zeros_like(table_shapes({Role.TARGET: limits}))
    cells = TableEdits({Role.TARGET: limits}).cells_for(changes)
    return functools.reduce(jax.jit(edit_table), cells, table)


@pytest.mark.parametrize(
    ("choice", "dtype"), [("auto", "float32"), ("auto", "bfloat16"), ("xla", "bfloat16")]
)
def test_no_program_copies_the_pool(choice, dtype):
    models = {role: Programs(setup_for(role, dtype, choice, pages=1 << 16)) for role in Role}
    largest = {key.kind: recipe for key, recipe in RoundPrograms(models).recipes().items()}
    target = models[Role.TARGET]
    traced = [largest["propose"].trace(), largest["forward"].trace()]
    for program in [*traced, target.trace_scatter(RestoreChunk(2, 16))]:
        facts = examine(program, "cpu", target.layers)
        assert facts["aliased_bytes"] >= facts["pool_bytes"] and not facts["pool_copies"]
        assert facts["temp_bytes"] < facts["pool_bytes"] / 40


def test_no_program_copies_the_slots_tokens():
    limits = {"slots": 1000, "context": 8192, "lookup_depth": 17}
    programs = RoundPrograms({Role.TARGET: Programs(setup_for(Role.TARGET, **limits))})
    largest = {key.kind: recipe for key, recipe in programs.recipes().items()}
    for kind in ("edit", "select", "commit"):
        facts = examine(largest[kind].trace(), "cpu", programs.table.tokens)
        assert facts["temp_bytes"] < facts["pool_bytes"] / 10 and not facts["pool_copies"], kind


def test_a_planted_copy_of_the_pool_is_found():
    def reads_the_old_pool(cache, slots):
        written = device.write(cache, slots, device.read(cache, slots + 1))
        return written, jnp.sort(written + cache, axis=0)[0]

    programs = Programs(setup_for(Role.DRAFT, kernels="xla", pages=64))
    traced = jax.jit(reads_the_old_pool, donate_argnums=0).trace(programs.cache[0], np.arange(4))
    assert examine(traced, "cpu", programs.layers)["pool_copies"]


@pytest.fixture(scope="module")
def draft():
    setup = setup_for(Role.DRAFT)
    return DeviceRunner([setup], [create_store(1, setup.token_bytes)], lambda _: None)


def propose(runner, step, rows, depths):
    runner(tasks.Launch(changes=[step], rows=rows, depths=depths))
    return runner(tasks.Read()).columns


def test_padding_and_rows_that_do_not_draft_write_only_to_the_spare_page(draft):
    step = joining([[5, 6], [8], [7]], Role.DRAFT, [[4], [2], [1]])
    assert propose(draft, step, [0, 1, 2], [4, 0, 1]).draft_valid == [5, 0, 1]
    with draft.models[Role.DRAFT].cache.lent() as layers:
        entries = np.asarray(device.read(layers[1], np.arange(6 * 16)))
    assert (16 + np.flatnonzero(entries[16:].any(axis=(1, 2)))).tolist() == [16, *range(64, 69)]


def test_a_draft_stops_once_its_chance_of_being_right_is_below_the_floor(draft):
    def drafted(floor, calibration=0.0):
        step = joining([[5, 6]], Role.DRAFT, [[4]])
        guidance = Guidance(calibration=calibration, draft_floor=floor)
        return propose(draft, msgspec.structs.replace(step, guidance=guidance), [0], [4])

    whole = drafted(0)
    products = np.cumprod(whole.confidences[0]).tolist()
    assert 0 < products[3] < products[0] < 1
    for floor, count in [(1.001 * products[1], 2), (1, 1), (1.001 * products[2], 3)]:
        assert drafted(floor).tokens == [whole.tokens[0][:count]]
    assert drafted(1.001 * products[1] ** 2, calibration=np.log(2)).drafted == [2]


def slow_look_up(tokens, reference, count):
    for length in range(min(LONGEST_MATCH, len(tokens)), 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                grown = list(tokens)
                for index in range(count):
                    grown.append(grown[end + index])
                return grown[len(tokens) :], length
        for end in range(len(reference) - 1, length - 1, -1):
            if reference[end - length : end] == tokens[-length:]:
                return reference[end : end + count], length
    return [], 0


def test_lookup_continues_the_longest_and_then_the_latest_match():
    pick, limits = random.Random(0), msgspec.structs.replace(LIMITS, slots=600, context=1200)
    alphabets = pick.choices([[0], [0, 151_935], [0, 1, 0xD800], range(40)], k=limits.slots)
    texts = [pick.choices(a, k=pick.randint(1, pick.choice([9, 60, 1200]))) for a in alphabets]
    others = [pick.choices(alphabet, k=pick.choice([0, 20, 240])) for alphabet in alphabets]
    references = Step(2, references=[Reference(*pair) for pair in enumerate(others)])
    table = table_with(limits, [joining(texts, Role.TARGET, []), references])
    lengths = jnp.array([len(text) for text in texts])
    run = jax.jit(look_up, static_argnums=(3, 4))
    found = [array.tolist() for array in run(table, jnp.arange(len(texts)), lengths, 8, "cpu")]
    for text, other, tokens, count, length in zip(texts, others, *found, strict=True):
        assert (tokens[:count], length) == slow_look_up(text, other, 8)
        assert fake.look_up(text, other, 8) == slow_look_up(text, other, 8)


class Recording:
    def __init__(self):
        self.proposals = []

    def verify(self, slot, proposals):
        self.proposals.append(proposals)
        return [0]


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_device_selects_the_proposals_that_the_plain_python_does(platform):
    pick, limits = random.Random(1), msgspec.structs.replace(LIMITS, lookup_depth=6)
    run_select, seen = jax.jit(functools.partial(select, limits=limits, platform=platform)), set()
    for _ in range(150):
        texts = [pick.choices(range(3), k=pick.randint(1, 18)) for _ in range(pick.randint(1, 4))]
        drafts = [pick.choices(range(3), k=pick.randint(0, 4)) for _ in texts]
        confidences = [[fake.CONFIDENCE] * len(draft) for draft in drafts]
        times = {1: 10.0, 4: 11.0, 100: pick.uniform(12, 200)} if pick.random() < 0.7 else {}
        chances = [pick.random() for _ in range(LONGEST_MATCH + 1)]
        guidance = Guidance(pick.uniform(-1, 1), 0, chances, times)
        step = joining(texts, Role.TARGET, [[1]] * len(texts), max_length=pick.choice([12, 99]))
        step, rows = msgspec.structs.replace(step, guidance=guidance), range(len(texts))
        room = pick.randint(0, 16) if times else 24

        oracle = fake.FakeDevice({Role.TARGET: limits}, expected := Recording())
        oracle.apply([step])
        oracle.run(tasks.Launch(rows=rows, feed=Feed(1, drafts=drafts), proposals=room))
        table, found = run_select(
            table_with(limits, [step]),
            pack_slots(rows, limits),
            pack_drafts(drafts, confidences, limits),
            pack_drafts([], [], limits),
            pack_guidance(guidance, limits),
            Room(room, 0),
        )
        tokens, counts = np.asarray(table.tokens), np.asarray(found.counts)
        live = [row for row in rows if found.is_live[row]]
        ours = [tokens[row, len(texts[row]) :][: counts[row]].tolist() for row in live]
        assert ours == expected.proposals
        seen |= {np.sign(counts[row] - len(drafts[row])) for row in live}
    assert seen == {-1, 0, 1}
