"""Choosing a config, planning memory, and refusing before any worker starts."""

import dataclasses
import json
import shutil

import pytest

from nebulajax import LLM, ConfigError, deployment
from nebulajax.config import read_config
from nebulajax.models.checkpoint import Checkpoint
from nebulajax.models.spec import read_spec
from nebulajax.models.tiny import byte_tokenizer
from nebulajax.models.weights import Weights
from nebulajax.profile import read_profile
from nebulajax.runtime import choice, devices, models, plan
from nebulajax.runtime.devices import Machine
from nebulajax.sim import planner
from nebulajax.sim.scenario import Scenario
from nebulajax.tuning import GIB

RTX_4090 = int(0.92 * 23.6 * GIB)


def gpus(count, memory=RTX_4090):
    return Machine(free_host_bytes=128 * GIB, platform="gpu", device_bytes=(memory,) * count)


@pytest.fixture
def planned(monkeypatch):
    """Plans for a machine that we lack, with Qwen3's real shapes and no download."""

    def qwen3(name):
        layers, hidden, mlp, heads = (36, 4096, 12288, 32) if "8B" in name else (28, 1024, 3072, 16)
        config = {"model_type": "qwen3", "num_key_value_heads": 8, "vocab_size": 151_936}
        config |= {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
        config |= {"num_attention_heads": heads, "max_position_embeddings": 40_960}
        return Checkpoint(
            weights=Weights(spec=read_spec(config), dtype="bfloat16"),
            tokenizer=byte_tokenizer(),
            eos_token_ids=frozenset(),
            sampling_defaults={},
        )

    def make(machine, config=None, **options):
        monkeypatch.setattr(choice, "inspect_machine", lambda platform: machine)
        monkeypatch.setattr(models, "open_checkpoint", qwen3)
        return plan.make_plan(*choice.settle_config(config, options))

    return make


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": "tiny", "draft_wrkers": 2}, "'draft_wrkers'; did you mean draft_workers?"),
        ({"config": "tiny", "depth": 9}, "depth cannot be 9.*0 to 8"),
        ({"config": "tiny", "dtype": "half"}, "bfloat16 or float32"),
        ({"config": "huge"}, "Unknown config 'huge'; use rtx4090x4, cpu, tiny"),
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


def test_two_swapped_token_ids_are_refused(qwen, tmp_path):
    draft = shutil.copytree(qwen, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=r"different tokenizers \(id 64 is 'a' and 'b'\); choose"):
        LLM(qwen, draft_model=draft)


def test_the_papers_config_gives_each_worker_its_own_card(planned, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    made = planned(gpus(5), "rtx4090x4")
    assert [w.environment["CUDA_VISIBLE_DEVICES"] for w in made.workers] == ["7", "5", "3", "1"]
    assert [w.start.setups[-1].limits.batch_rows for w in made.workers] == [128, 128, 32, 32]
    assert made.token_bytes == {"draft": 112 * 1024, "target": 144 * 1024}
    assert dict(made.settings.service_interval_ns) == {"draft": 160e6, "target": 130e6}
    target = made.workers[-1].start.setups[-1]
    assert target.weights.spec.parameters == 8_190_735_360 and target.dtype == "bfloat16"
    assert 2 * 32 * 160 < 16 * target.limits.pages < (RTX_4090 - target.weights.nbytes) / 147_456


@pytest.mark.parametrize(
    ("machine", "config", "message"),
    [
        (dataclasses.replace(gpus(4), has_bfloat16=False), "rtx4090x4", "Ampere.*kernels=xla"),
        (gpus(3), "rtx4090x4", "need 4 GPU devices, but JAX sees 3. Lower draft_workers"),
        (gpus(4, 15 * GIB), "rtx4090x4", "target worker's device memory, and 15.0 GiB is free"),
        (Machine(free_host_bytes=2 * GIB), "cpu", "host memory, and 2.0 GiB is free"),
    ],
)
def test_a_machine_that_is_too_small_is_refused(planned, machine, config, message):
    with pytest.raises(ConfigError, match=message):
        planned(machine, config)


@pytest.mark.parametrize(
    ("machine", "name", "model", "roles"),
    [
        (gpus(8), "rtx4090x4", "Qwen3-8B", "d d t t"),
        (gpus(3), "rtx4090x4", "Qwen3-8B", "d t t"),
        (gpus(1), "rtx4090x4", "Qwen3-8B", "dt"),
        (gpus(2, 6 * GIB), "cpu", "360M", "t"),
        (gpus(1, 6 * GIB), "cpu", "360M", "t"),
        (gpus(2, 8 * GIB), "cpu", "1.7B", "d t"),
        (Machine(free_host_bytes=16 * GIB), "cpu", "1.7B", "d t"),
        (Machine(free_host_bytes=4 * GIB), "cpu", "360M", "t"),
    ],
)
def test_with_no_config_one_that_fits_is_picked_and_named(
    planned, caplog, machine, name, model, roles
):
    made = planned(machine)
    assert model in made.model and f"config={name}" in caplog.text
    assert " ".join("".join(role[0] for role in w.roles) for w in made.workers) == roles
    assert made.workers[0].start.setups[-1].platform == machine.platform


def test_a_model_alone_inherits_no_draft_and_unused_options_are_logged(planned, caplog):
    made = planned(Machine(free_host_bytes=16 * GIB), model="mine", max_draft_batch=2)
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
def test_the_mode_can_change_alone(planned, caplog, mode, roles, ignored):
    made = planned(gpus(4), "rtx4090x4", mode=mode, draft_workers=1, policy="paper")
    assert "".join(role[0] for worker in made.workers for role in worker.roles) == roles
    assert made.settings.policy == "cohorts" and ignored in caplog.text


@pytest.mark.parametrize("requests", [2, 8])
def test_mode_auto_takes_the_planners_choice(planned, caplog, requests):
    made = planned(gpus(2), "rtx4090x4", mode="auto", planned_requests=requests)
    workload = Scenario(profile=read_profile("paper"), transfers="profiled", requests=requests)
    results = map(planner.evaluate, planner.shortlist(workload, 2))
    best = max(results, key=lambda each: each["tokens_per_s"])["options"]
    assert f"the planner chose mode={best['mode']}," in caplog.text
    assert [worker.roles for worker in made.workers] == deployment.worker_roles(
        best["mode"], best.get("draft_workers", 0), best["target_workers"]
    )


def test_mode_auto_respects_the_users_limits_and_the_machines(planned):
    options = {"mode": "auto", "draft_workers": 0, "max_target_batch": 2}
    (worker,) = planned(Machine(free_host_bytes=16 * GIB), "cpu", **options).workers
    assert [(s.role, s.limits.batch_rows) for s in worker.start.setups] == [("target", 2)]
    with pytest.raises(ConfigError, match="Too little memory"):
        planned(Machine(free_host_bytes=GIB), "cpu", mode="auto")


def test_only_the_draft_is_quantized_and_plain_mode_drops_lookup(planned):
    machine = Machine(free_host_bytes=16 * GIB)
    made = planned(machine, "cpu")
    assert [worker.start.setups[0].quantization for worker in made.workers] == ["int8", "none"]
    assert made.settings.auto_depth and made.settings.lookup
    assert planned(machine, "cpu", draft_workers=0).settings.lookup
    assert not planned(machine, "cpu", mode="plain").settings.lookup
    assert not planned(machine, "cpu", depth="0").settings.lookup
    assert not planned(gpus(4), "rtx4090x4").settings.auto_depth


def test_without_the_compiled_kernels_there_is_a_warning(planned, caplog, monkeypatch):
    monkeypatch.setattr(plan, "find_library", lambda: None)
    planned(Machine(free_host_bytes=16 * GIB), "cpu")
    assert "falls back to XLA" in caplog.text


def test_the_probe_process_reports_what_jax_sees():
    assert devices._probe() == {"platform": "cpu", "has_bfloat16": True, "device_bytes": (0,)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ['{"version": 1, "model": "é", "depth": 2}', 'version = 1\r\nmodel = "é"\r\ndepth = 2\r\n'],
)
def test_a_config_file_is_json_or_toml(tmp_path, text, encoding):
    (tmp_path / "config").write_bytes(text.encode(encoding))
    assert read_config(tmp_path / "config") == {"model": "é", "depth": 2}


@pytest.mark.parametrize(
    ("text", "cause"), [("version = 2", "version 2"), ("dept = 2", "'dept'"), ("a = [", "Invalid")]
)
def test_a_bad_config_file_is_named(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"mine.toml: .*{cause}"):
        LLM(config=tmp_path / "mine.toml")
