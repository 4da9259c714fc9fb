"""Choosing a config, planning memory, and refusing before any worker starts."""

import re
import shutil

import msgspec
import pytest

from nebulajax import LLM, ConfigError
from nebulajax.engine.host import Host
from nebulajax.engine.launcher import LocalLauncher
from nebulajax.engine.settling import settle_config
from nebulajax.hardware.cards import CARDS, GIB, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.planning import modes, plan
from nebulajax.planning.placement import place_another
from nebulajax.planning.profiles import read_profile
from nebulajax.protocol.messages import Role
from nebulajax.sim import recommend
from nebulajax.sim.scenario import Scenario
from tests.support import hf


def device(name="rtx4090", **changes):
    card = msgspec.structs.replace(CARDS[name], **changes)
    return Device(card, card.memory_bytes)


def machine_of(*devices):
    return Machine(free_host_bytes=256 * GIB, devices=devices)


def gpus(count, name="rtx4090", **changes):
    return machine_of(*[device(name, **changes)] * count)


def planned(machine, config=None, **options):
    """For a machine that we lack, with the models' real shapes and no download."""
    return plan.make_plan(*settle_config(config, options | {"load_format": "dummy"}, machine))


def setups(made):
    return [worker.start.setups[-1] for worker in made.workers]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "tiny", "draft_wrkers": 2}, "'draft_wrkers'; did you mean draft_workers?"),
        ({"config": "tiny", "depth": 16}, "depth cannot be 16.*0 to 15"),
        ({"config": "tiny", "dtype": "float64"}, "bfloat16 or float32"),
        ({"config": "huge"}, "Unknown config 'huge'; use rtx4090x4, rtx4090, h100"),
        ({"model": "/no/such/model"}, "'/no/such/model'.*no such folder; check the path"),
        ({"config": "rtx4090x4"}, "need 4 GPU devices, but JAX sees 0.*config=cpu"),
        ({"config": "tiny", "kv_tokens": 2**30}, "Too little memory.*GiB is free.*kv_tokens"),
        ({"config": "tiny", "max_model_len": 4096}, "beyond the 2048 positions.*lower it"),
        ({"config": "tiny", "max_model_len": 64, "kv_tokens": 48}, "holds 48 tokens.*raise kv_"),
    ],
)
def test_a_refusal_is_one_short_line_with_cause_and_remedy(options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        LLM(**options)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 250


def test_the_papers_config_gives_each_worker_its_own_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    made = planned(gpus(5), "rtx4090x4")
    assert [w.environment["CUDA_VISIBLE_DEVICES"] for w in made.workers] == ["7", "5", "3", "1"]
    assert [w.start.setups[-1].limits.batch_rows for w in made.workers] == [128, 128, 32, 32]
    assert [w.token_bytes[w.role] // 1024 for w in made.workers] == [112, 112, 144, 144]
    assert dict(made.settings.service_interval_ns) == {"draft": 160e6, "target": 130e6}
    target = made.workers[-1].start.setups[-1]
    assert target.weights.spec.parameters == 8_190_735_360 and target.dtype == "bfloat16"
    assert 2 * 32 * 160 < 16 * target.limits.pages < (24 * GIB - target.weights.nbytes) / 147_456


@pytest.mark.parametrize(
    ("machine", "config", "message"),
    [
        (gpus(4, capability=(7, 5)), "rtx4090x4", "Ampere.*kernels=xla"),
        (gpus(3), "rtx4090x4", "need 4 GPU devices, but JAX sees 3. Lower draft_workers"),
        (gpus(4, memory_bytes=15 * GIB), "rtx4090x4", "13.8 GiB is free. The weights take 15.3"),
        (Machine(free_host_bytes=2 * GIB), "cpu", "host memory, and 2.0 GiB is free"),
    ],
)
def test_a_machine_that_is_too_small_is_refused(machine, config, message):
    with pytest.raises(ConfigError, match=message):
        planned(machine, config)


@pytest.mark.parametrize(
    ("machine", "name", "model", "roles"),
    [
        (gpus(8), "rtx4090x4", "Qwen3-8B", "d d t t"),
        (gpus(3), "rtx4090x4", "Qwen3-8B", "d t t"),
        (gpus(1), "rtx4090", "Qwen3-8B", "dt"),
        (gpus(1, "h100"), "h100", "Qwen3-8B", "dt"),
        (gpus(8, "a100"), "h100x8", "Qwen3-8B", "d d d t t t t t"),
        (gpus(4, "v5e"), "v5e", "Qwen3-1.7B", "d t t t"),
        (gpus(1, "v5e"), "v5e", "Qwen3-1.7B", "dt"),
        (gpus(2, memory_bytes=6 * GIB), "cpu", "360M", "t"),
        (gpus(1, memory_bytes=6 * GIB), "cpu", "360M", "t"),
        (gpus(2, memory_bytes=8 * GIB), "cpu", "1.7B", "d t"),
        (Machine(free_host_bytes=16 * GIB), "cpu", "1.7B", "d t"),
        (Machine(free_host_bytes=4 * GIB), "cpu", "360M", "t"),
    ],
)
def test_with_no_config_one_that_fits_is_picked_and_named(caplog, machine, name, model, roles):
    made = planned(machine)
    assert model in made.model and re.search(rf"config={name}\b", caplog.text)
    assert " ".join("".join(role[0] for role in w.roles) for w in made.workers) == roles
    assert made.workers[0].start.setups[-1].card.platform == machine.platform


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 40_960}, r"each NVIDIA GeForce RTX 4090.*Lower max_model_len to (\d+)"),
        ({"kv_tokens": 100_000}, r"Lower kv_tokens to (\d+)"),
    ],
)
def test_the_value_that_a_refusal_suggests_is_the_most_that_fits(options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        planned(gpus(4), "rtx4090x4", **options)
    (name,), fitting = options, int(re.search(message, str(caught.value))[1])
    assert 16 * setups(planned(gpus(4), "rtx4090x4", **{name: fitting}))[-1].limits.pages == fitting
    with pytest.raises(ConfigError):
        planned(gpus(4), "rtx4090x4", **{name: fitting + 16})


@pytest.mark.parametrize(
    ("machine", "config", "options", "message"),
    [
        (gpus(4), "rtx4090x4", {"max_target_batch": 1024}, "Lower max_target_batch"),
        (gpus(2), "rtx4090x4", {"worker_devices": "0,0,1,1"}, "fewer workers on the card"),
        (gpus(2), "rtx4090x4", {"worker_devices": "0,1"}, "names 2 devices, but there are 4"),
        (gpus(2), "rtx4090x4", {"worker_devices": "0,0,1,2"}, "JAX sees 2.*count them from 0"),
        (gpus(2), "rtx4090x4", {"worker_devices": "0,gpu"}, "worker_devices cannot be"),
        (gpus(4, "v5e"), "v5e", {"worker_devices": "0,0,1,2"}, "belongs to one process"),
        (gpus(4, "v5e"), "v5e", {"model": "Qwen/Qwen3-8B"}, "weights take 15.3 GiB"),
        (gpus(4, "v5e"), "v5e", {"max_target_batch": 128, "max_model_len": 30_000}, "takes 24576"),
        (machine_of(Device(CARDS["rtx4090"], 12 * GIB)), "rtx4090", {}, "programs hold 11.5 GiB"),
    ],
)
def test_a_placement_that_cannot_work_says_what_to_change(machine, config, options, message):
    with pytest.raises(ConfigError, match=message):
        planned(machine, config, **options)


@pytest.mark.parametrize(("cards", "roles"), [(1, ["both"]), (2, ["draft", "target"])])
def test_a_model_and_its_draft_share_a_lone_card_unasked(cards, roles):
    made = planned(gpus(cards), model="Qwen/Qwen3-8B", draft_model="Qwen/Qwen3-0.6B")
    assert [worker.role for worker in made.workers] == roles


def test_workers_that_share_a_card_split_it():
    made = planned(gpus(1), "rtx4090x4", draft_workers=1, target_workers=1, worker_devices="0,0")
    shares = [float(w.environment["XLA_CLIENT_MEM_FRACTION"]) for w in made.workers]
    assert 0.85 < sum(shares) < 0.9 and made.settings.shared_cores
    for share, setup in zip(shares, setups(made), strict=True):
        needed = setup.weights.nbytes + 16 * setup.limits.pages * setup.weights.kv_token_bytes(
            "bfloat16"
        )
        assert needed + GIB / 2 < share * CARDS["rtx4090"].memory_bytes < needed + 2 * GIB


def test_a_cpu_draft_for_a_gpu_target_has_its_own_type_limits_and_costs():
    made = planned(
        gpus(1), "rtx4090x4", draft_workers=1, target_workers=1, worker_devices=["cpu", 0]
    )
    assert [w.environment["JAX_PLATFORMS"] for w in made.workers] == ["cpu", "cuda"]
    facts = [(s.dtype, s.limits.batch_rows, s.pinned_pages > 0) for s in setups(made)]
    assert facts == [("float32", 32, False), ("bfloat16", 32, True)]
    assert made.settings.workers[0]["draft"].profile.decode[0].ms > 40
    assert not made.settings.shared_cores


def test_unlike_gpus_get_their_own_pools_and_costs_and_targets_get_the_largest():
    machine = machine_of(device("h100"), device(), device(memory_bytes=8 * GIB))
    made = planned(machine, "h100x8", draft_workers=1, target_workers=2, max_target_batch=32)
    assert [w.environment["CUDA_VISIBLE_DEVICES"] for w in made.workers] == ["2", "1", "0"]
    small, large = (lanes["target"] for lanes in made.settings.workers[1:])
    assert large.limits.pages > 10 * small.limits.pages
    assert large.limits.context == small.limits.context == 16 * small.limits.pages
    assert small.profile.decode[0].ms > 3 * large.profile.decode[0].ms


def test_a_sharded_target_gets_its_own_devices_and_a_share_of_each():
    made = planned(gpus(8, "h100"), "h100x8-32b")
    visible = [worker.environment["CUDA_VISIBLE_DEVICES"] for worker in made.workers]
    assert visible == ["0", "1", "2,3", "4,5", "6,7"]
    # Half of the matrices, and all of the norms.
    norms = 2 * (5120 + 64 * 2 * (5120 + 128))
    assert made.workers[-1].budget.models["target"].weight_bytes == 32_762_123_264 + norms // 2
    chips = [worker.environment for worker in planned(gpus(4, "v5e"), "v5e-8b").workers]
    assert [each["TPU_VISIBLE_CHIPS"] for each in chips] == ["3", "2", "0,1"]
    assert chips[-1]["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,2,1"
    with pytest.raises(ConfigError, match="overlap"):
        planned(gpus(8, "h100"), "h100x8-32b", worker_devices="0,1,2,3,6")


def test_an_added_worker_gets_an_idle_card_or_neighbouring_chips():
    machine = machine_of(Device(CARDS["rtx4090"], GIB), *[device()] * 5)
    config, _ = settle_config("rtx4090x4", {}, machine)
    assert place_another(config, machine, Role.TARGET, {1, 2, 3, 4}).devices == (5,)
    config, machine = settle_config("v5e-8b", {}, gpus(8, "v5e"))
    assert place_another(config, machine, Role.TARGET, {0, 1, 2}).devices == (4, 5)


def test_an_added_worker_takes_the_device_that_a_removed_one_freed(monkeypatch):
    config, machine = settle_config("rtx4090x4", {"load_format": "dummy"}, gpus(4))
    launcher = LocalLauncher(plan.Planner(config), machine)
    monkeypatch.setattr(Host, "spawn", lambda *arguments: 0)
    with pytest.raises(ConfigError, match="0 are free; remove a worker first"):
        launcher.add(4, Role.TARGET)
    launcher.remove(1)
    launcher.add(4, Role.TARGET)
    (added, connection, *_), peer = launcher.launch(4), launcher.plan.workers[3]
    connection.close()
    assert added.environment["CUDA_VISIBLE_DEVICES"] == "1" and added.lanes == peer.lanes


def test_each_tpu_worker_gets_its_own_chip_and_port():
    made = planned(gpus(4, "v5e"), "v5e")
    for name in ("TPU_VISIBLE_CHIPS", "TPU_PROCESS_PORT"):
        assert len({worker.environment[name] for worker in made.workers}) == 4


def test_a_model_alone_inherits_no_draft_and_unused_options_are_logged(caplog):
    made = planned(Machine(free_host_bytes=16 * GIB), model="Qwen/Qwen3-0.6B", max_draft_batch=2)
    assert [(w.start.setups[-1].role, w.start.setups[-1].limits.depth) for w in made.workers] == [
        ("target", 0)
    ]
    assert "ignoring max_draft_batch" in caplog.text


@pytest.mark.parametrize(
    ("mode", "roles", "ignored"),
    [
        ("paired", "ddtt", "draft_workers, policy"),
        ("colocated", "dtdt", "policy"),
        ("plain", "tt", "policy"),
    ],
)
def test_the_mode_can_change_alone(caplog, mode, roles, ignored):
    made = planned(gpus(4), "rtx4090x4", mode=mode, draft_workers=1, policy="paper")
    assert "".join(role[0] for worker in made.workers for role in worker.roles) == roles
    assert made.settings.policy == "cohorts" and ignored in caplog.text


@pytest.mark.parametrize("requests", [2, 8])
@pytest.mark.slow
def test_mode_auto_takes_the_planners_choice(caplog, requests):
    made = planned(gpus(2), "rtx4090x4", mode="auto", planned_requests=requests)
    workload = Scenario(profile=read_profile("paper"), transfers="profiled", requests=requests)
    results = map(recommend.evaluate, recommend.shortlist(workload, 2))
    best = max(results, key=lambda each: each["tokens_per_s"])["options"]
    assert f"the simulator chose mode={best['mode']}," in caplog.text
    assert [worker.roles for worker in made.workers] == modes.worker_roles(
        best["mode"], best.get("draft_workers", 0), best["target_workers"]
    )


def test_mode_auto_respects_the_users_limits_and_the_machines():
    options = {"mode": "auto", "draft_workers": 0, "max_target_batch": 2}
    (worker,) = planned(Machine(free_host_bytes=16 * GIB), "cpu", **options).workers
    assert [(s.role, s.limits.batch_rows) for s in worker.start.setups] == [("target", 2)]
    with pytest.raises(ConfigError, match="Too little memory"):
        planned(Machine(free_host_bytes=GIB), "cpu", mode="auto")


def test_only_the_draft_is_quantized_and_plain_mode_drops_lookup():
    machine = Machine(free_host_bytes=16 * GIB)
    made = planned(machine, "cpu")
    assert [{e.bits for e in own.weights.schemes.values()} for own in setups(made)] == [{8}, set()]
    assert made.settings.auto_depth
    for options in [{}, {"draft_workers": 0}, {"mode": "plain"}, {"depth": "0"}]:
        target = setups(planned(machine, "cpu", **options))[-1]
        assert bool(target.limits.lookup_depth) == (options.keys() <= {"draft_workers"})
    assert not planned(gpus(4), "rtx4090x4").settings.auto_depth


def test_without_the_compiled_kernels_there_is_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(plan, "find_library", lambda: None)
    planned(Machine(free_host_bytes=16 * GIB), "cpu")
    assert "falls back to XLA" in caplog.text


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("name", "gib", "capability"), [("T4", 15, (7, 5)), ("V100", 31, (7, 0))])
def test_what_is_said_to_fit_an_old_card_does(count, name, gib, capability):
    old = Device(device(capability=capability, memory_bytes=gib * GIB).card, gib * GIB)
    made = planned(machine_of(*[old] * count))
    assert {(each.kernels, each.dtype) for each in setups(made)} == {("xla", "float32")}, name


def test_the_models_sampling_defaults_are_logged_and_can_be_ignored(qwen, tmp_path, caplog):
    folder = shutil.copytree(qwen, tmp_path / "m")
    (folder / "generation_config.json").write_text('{"top_k": 1}')

    def defaults(**options):
        settled = settle_config(None, {"model": folder} | options, machine_of())
        return plan.make_plan(*settled).target.sampling_defaults

    assert defaults(generation_config="none") == {} and "top_k" not in caplog.text
    assert defaults() == {"top_k": 1} and "sets top_k=1" in caplog.text


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({}, ("float32", "float16", False)),
        ({"dtype": "float32"}, ("float32", "float32", True)),
        ({"dtype": "bfloat16"}, ("bfloat16", "bfloat16", False)),
        ({"kv_cache_dtype": "fp8"}, ("float32", "float8_e4m3fn", False)),
    ],
)
def test_a_cpu_is_exact_only_in_float32(options, types):
    for setup in setups(planned(machine_of(), "cpu", draft_quantization="none", **options)):
        assert (setup.dtype, setup.kv_dtype, setup.is_exact) == types


def test_a_rounded_draft_need_not_be_exact_beside_an_exact_target():
    planned_setups = setups(planned(machine_of(), "cpu", dtype="float32"))
    assert {each.role: each.is_exact for each in planned_setups} == {"draft": False, "target": True}


def test_fp8_halves_the_kv_and_the_layers_but_spares_the_tables():
    def target(**options):
        return setups(planned(gpus(1), model="Qwen/Qwen3-8B", max_model_len=4096, **options))[0]

    usual, narrow, rounded = target(), target(kv_cache_dtype="fp8"), target(quantization="fp8")
    assert narrow.limits.pages >= 2 * usual.limits.pages
    tables = 2 * 151_936 * 4096 * 2
    assert rounded.weights.nbytes - tables == pytest.approx(
        (usual.weights.nbytes - tables) / 2, 0.01
    )


def test_quantized_weights_are_not_rounded_again_or_cut_through_a_group(qwen, tmp_path):
    with pytest.raises(ConfigError, match="quantized already"):
        planned(gpus(1), model="Qwen/Qwen3-8B-FP8", quantization="int8")
    changes = {"num_attention_heads": 4, "num_key_value_heads": 4, "hidden_size": 64}
    hf.edit_json(shutil.copytree(qwen, tmp_path / "m") / "config.json", **changes)
    with pytest.raises(ConfigError, match="cut through the quantized groups"):
        planned(gpus(4), model=tmp_path / "m", quantization="int8", target_devices=4)
