"""`launch.check`. CI runs it at Qwen3's full size too."""

import json
from importlib.metadata import entry_points

import pytest
from transformers import Gemma2Config

from nebulajax import ConfigError
from nebulajax.hardware.cards import GIB
from nebulajax.protocol.messages import Job
from nebulajax.tools.check.compiler import outside_graphs
from nebulajax.tools.check.job_times import roofline_ms
from nebulajax.tools.check.run import faults_of, plan_absent
from tests.support import gguf_files, hf
from tests.support.launching import launch

SMALL = ["--config=tiny", "--max_draft_batch=1", "--max_target_batch=1", "--depth=4"]


@pytest.mark.slow
def test_check_reports_each_workers_memory():
    done = launch("check", *SMALL, "--mode=plain", "--json")
    report = json.loads(done.stdout)
    assert report["ok"] and done.returncode == 0, report["problems"]
    (worker,) = report["workers"]
    assert worker["role"] == "target" and worker["weight_bytes"] == 2 * 144_160
    assert worker["temp_bytes"] > 0 and worker["kv_tokens"] == 4 * 2048


@pytest.mark.slow
@pytest.mark.skipif(not entry_points(group="jax_plugins"), reason="needs the check extra")
def test_the_widest_heads_stay_in_an_h100s_registers_with_every_feature(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 512, "head_dim": 256}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8}
    Gemma2Config(**sizes, **counts, sliding_window=1024).save_pretrained(tmp_path)
    options = ["--cards=h100", "--kv_cache_dtype=fp8", "--kv_tokens=16384", "--mode=plain"]
    report = json.loads(launch("check", f"--model={tmp_path}", *options, "--json").stdout)
    assert report["ok"], report["problems"]


@pytest.mark.slow
@pytest.mark.skipif(not entry_points(group="jax_plugins"), reason="needs the check extra")
def test_every_form_of_a_gguf_matrix_compiles_for_an_h100(tmp_path):
    def kind_of(name):
        return gguf_files.Type.MXFP4 if "blk.1.ffn_up" in name else gguf_files.mixed(name)

    file = gguf_files.write(
        hf.random_model("qwen3", **gguf_files.WIDE), tmp_path / "m.gguf", kind_of
    )
    options = ["--cards=h100", "--kv_tokens=16384", "--mode=plain"]
    report = json.loads(launch("check", f"--model={file}", *options, "--json").stdout)
    assert report["ok"], report["problems"]


def test_check_refuses_a_config_that_cannot_fit_in_its_json_too():
    done = launch("check", "--config=rtx4090", "--max_model_len=40000", "--json")
    assert done.returncode == 1 and "Lower max_model_len to" in done.stderr
    assert json.loads(done.stdout)["ok"] is False


@pytest.mark.parametrize(
    ("config", "roles", "gib"),
    [
        ("rtx4090x4", "ddtt", 24),
        ("rtx4090", "b", 24),
        ("h100", "b", 80),
        ("h100x8", "dddttttt", 80),
        ("v5e", "dttt", 16),
    ],
)
def test_each_named_config_fits_its_machine_with_no_download(config, roles, gib):
    plan = plan_absent(config, {}, [])
    assert "".join(worker.role[0] for worker in plan.workers) == roles and plan.context >= 8192
    assert all(0.85 < worker.budget.share_bytes / (gib * GIB) < 0.92 for worker in plan.workers)


@pytest.mark.parametrize(
    ("cards", "message"), [(["a10"], "Unknown card"), (["h100", "v5e"], "both")]
)
def test_cards_that_cannot_be_checked_are_named(cards, message):
    with pytest.raises(ConfigError, match=message):
        plan_absent("rtx4090x4", {}, cards)


def test_the_roofline_is_the_bytes_read_over_the_bandwidth_or_else_the_arithmetic():
    target = plan_absent("rtx4090x4", {}, ["h100"]).workers[-1].start.setups[0]
    read_bytes = 2 * (8_190_735_360 - 151_936 * 4096) + 32 * 1005 * 147_456
    assert roofline_ms(target, Job.VERIFY, 1000) == pytest.approx(read_bytes / 3352e6)
    tokens = target.limits.prefill_tokens
    flops = 2 * tokens * (8_190_735_360 - 2 * 151_936 * 4096)
    flops += 4 * 36 * 4096 * tokens**2 / 2  # Attention's.
    assert roofline_ms(target, Job.PREFILL, 0) == pytest.approx(flops / 989e9, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"aliased_bytes": 9}, "in place"),
        ({"pool_copies": 1}, "copies"),
        ({"recomputes": True}, "twice"),
        ({"temp_bytes": 99}, "100 were planned"),
        (
            {"outside_graphs": outside_graphs("000: kCommandBuffer\n  001: kCopy\n002: kWhile")},
            "CUDA",
        ),
        ({"spill_bytes": 4}, "spills"),
        ({"tensor_cores": False}, "tensor cores"),
        ({"kernels": []}, "lacks"),
    ],
)
def test_each_fault_of_a_compiled_program_is_reported(changes, fault):
    kernel = {"name": "paged_attention", "spill_bytes": 0, "tensor_cores": True} | changes
    facts = {"name": "verify", "aliased_bytes": 10, "pool_bytes": 10, "pool_copies": 0}
    facts["needs_attention_kernel"] = True
    facts |= {"recomputes": False, "temp_bytes": 5, "result_bytes": 5, "kernels": [kernel]}
    setup = plan_absent("rtx4090x4", {}, []).workers[-1].start.setups[0]
    found = faults_of(facts | changes, setup, 100)
    assert [fault in each for each in found] == [True] * bool(fault)
