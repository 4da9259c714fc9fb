"""New weights and sleep. The oracle is transformers, on whichever weights a result names."""

import asyncio
import gc
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest

from nebulajax import ConfigError, EngineError, SamplingParams
from nebulajax.engine.file_copies import OwnCopy
from nebulajax.engine.supervisor import Supervisor
from nebulajax.models.flax_import import nnx
from tests.support import engines, hf
from tests.support.engines import greedy, random_prompt, token_ids

PROMPTS = [random_prompt(length) for length in (3, 170)]
PARAMS = greedy(16)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [
        hf.save(hf.random_model("qwen3", seed), tmp_path_factory.mktemp("v")) for seed in (1, 2)
    ]


@pytest.fixture(scope="module")
def llm(qwen):
    """Pools, with the target as its own draft."""
    options = {"depth": 5, "target_workers": 2, "logprobs_mode": "processed_logprobs"}
    with engines.start(qwen, qwen, **options) as llm:
        yield llm


def expected(folder, params=PARAMS):
    return [hf.greedy(folder, prompt, params.max_tokens, ignore_eos=True) for prompt in PROMPTS]


def arrays_of(folder):
    return {name: tensor.numpy() for name, tensor in hf.load(folder).state_dict().items()}


def nested(arrays):
    """As Flax has them, with each matrix's inputs first."""
    tree = {}
    for name, array in arrays.items():
        *path, _ = name.split(".")
        leaf = "embedding" if "embed" in name else "kernel" if array.ndim == 2 else "scale"
        node = tree
        for key in path:
            node = node.setdefault(key, {})
        node[leaf] = jnp.asarray(array.T if leaf == "kernel" else array)
    return tree


def as_state(folder):
    def wrapped(node):
        return (
            {k: wrapped(v) for k, v in node.items()} if isinstance(node, dict) else nnx.Param(node)
        )

    return nnx.State(wrapped(nested(arrays_of(folder))))


def in_orbax(folder, path):
    with ocp.CheckpointManager(path) as manager:
        state = {"params": as_state(folder), "step": jnp.ones(1)}
        manager.save(7, args=ocp.args.StandardSave(state))
    return path / "7"


SOURCES = {
    "folder": lambda folder, path: shutil.copytree(folder, path),
    "arrays": lambda folder, path: arrays_of(folder),
    "pairs": lambda folder, path: hf.load(folder).named_parameters(),
    "state": lambda folder, path: as_state(folder),
    "orbax": in_orbax,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_after_an_update_no_old_prefix_is_used_and_the_draft_follows(llm, versions, tmp_path, kind):
    llm.update_weights(versions[0])
    for _ in range(2):
        before = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert before[1].num_cached_tokens == 160

    version = llm.update_weights(SOURCES[kind](versions[1], tmp_path / "saved"))
    after = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in after] == expected(versions[1])
    assert (after[1].weight_version, after[1].num_cached_tokens) == (version, 0)
    assert before[1].weight_version == version - 1
    assert after[1].outputs[0].num_rejected_tokens == 0 < after[1].outputs[0].num_accepted_tokens
    assert llm.stats()["compiles_after_warmup"] == 0


def test_weights_that_do_not_fit_are_refused_and_the_old_ones_go_on(llm, versions, tmp_path):
    version = llm.update_weights(versions[0])
    good = arrays_of(versions[1])
    name = "model.layers.1.mlp.up_proj.weight"
    other = hf.save(hf.random_model("qwen3", rms_norm_eps=0.1), tmp_path / "other")
    cases = {
        f"lack {name}": {key: value for key, value in good.items() if key != name},
        f"{name} has shape": good | {name: good[name].T},
        f"{name} is I32": good | {name: good[name].astype(np.int32)},
        "no place for the tensor model.layers.2": good | {name.replace("1", "2"): good[name]},
        "no place for the tensor .*lora_A": good | {name.replace("weight", "lora_A"): good[name]},
        "tensor base_model.*lora_B": good | {f"base_model.{name}.lora_B.weight": good[name]},
        f"{name} has NaN": good | {name: good[name] * np.nan},
        "describes another model": other,
        "no such folder": tmp_path / "absent",
        "no folder, mapping of arrays or Flax state": object(),
    }
    for message, source in cases.items():
        with pytest.raises(ConfigError, match=message):
            llm.update_weights(source)
    assert llm.stats()["weight_version"] == version
    assert token_ids(llm, PROMPTS, PARAMS) == expected(versions[0])


def test_if_a_worker_cannot_load_them_all_go_back(llm, versions, monkeypatch):
    version = llm.update_weights(versions[0])
    hold = Supervisor.hold

    def lose_the_files(self, weights, adapters, is_tentative=False):
        for path in weights["target"].digests if is_tentative else ():
            os.unlink(path)
        hold(self, weights, adapters, is_tentative=is_tentative)

    monkeypatch.setattr(Supervisor, "hold", lose_the_files)
    with pytest.raises(ConfigError, match="Nothing was changed"):
        llm.update_weights(versions[1])
    assert token_ids(llm, PROMPTS, PARAMS) == expected(versions[0])
    assert llm.stats()["weight_version"] == version and llm.stats()["restarts"] == 0


def test_each_request_runs_on_one_version_however_it_falls(llm, versions):
    first = llm.update_weights(versions[0])
    params = greedy(60)
    answers = [expected(folder, params) for folder in versions]
    results = []
    is_done = threading.Event()

    def keep_asking():
        while not is_done.is_set():
            results.append(llm.generate(PROMPTS, params, use_tqdm=False))

    threads = [threading.Thread(target=keep_asking) for _ in range(3)]
    for thread in threads:
        thread.start()
    for count in range(1, 5):
        llm.update_weights(versions[count % 2])
        engines.eventually(lambda c=count: any(r[0].weight_version == first + c for r in results))
    is_done.set()
    for thread in threads:
        thread.join()
    for pair in results:
        found = [result.outputs[0].token_ids for result in pair]
        assert found == answers[(pair[0].weight_version - first) % 2]


def test_processed_logprobs_are_those_of_what_is_sampled_from(llm, versions):
    llm.update_weights(versions[0])
    params = SamplingParams(max_tokens=8, temperature=0.6, top_k=4, top_p=0.9, logprobs=6, seed=1)
    params.logit_bias = {7: 5.0}
    (output,) = engines.outputs(llm, PROMPTS[0], params)
    logits = hf.logits(versions[0], PROMPTS[0] + output.token_ids[:-1])[len(PROMPTS[0]) - 1 :]
    logits[:, 7] += 5
    for scores, chances in zip(output.logprobs, hf.probabilities(logits, 0.6, 4, 0.9), strict=True):
        found = {token: np.exp(entry.logprob) for token, entry in scores.items()}
        assert found == pytest.approx({token: chances[token] for token in scores}, abs=1e-5)


def test_a_reset_forgets_prefixes_and_stops_no_request(llm):
    token_ids(llm, PROMPTS, PARAMS)

    async def reset_midway():
        tokens = []
        async for delta in llm.stream(PROMPTS[1], greedy(100)):
            tokens += delta.token_ids
            assert llm.reset_prefix_cache()
        return tokens

    tokens = asyncio.run(reset_midway())
    (result,) = llm.generate(PROMPTS[1], greedy(100), use_tqdm=False)
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (0, tokens)


@pytest.mark.slow
def test_workers_that_are_killed_during_an_update_come_back_with_it(
    llm, versions, tmp_path, monkeypatch
):
    llm.update_weights(versions[0])
    hold = Supervisor.hold

    def kill_the_targets(self, *arguments, **options):
        hold(self, *arguments, **options)
        for worker in list(self.workers.values())[1:]:
            os.kill(worker.launched.pid, signal.SIGKILL)

    monkeypatch.setattr(Supervisor, "hold", kill_the_targets)
    llm.update_weights(shutil.copytree(versions[1], tmp_path / "saved"))
    assert token_ids(llm, PROMPTS, PARAMS) == expected(versions[1])

    shutil.rmtree(tmp_path / "saved")
    engines.eventually(lambda: all(w["state"] == "ready" for w in llm.stats()["workers"]))
    for worker in llm.stats()["workers"]:
        os.kill(worker["pid"], signal.SIGKILL)
    assert token_ids(llm, PROMPTS, PARAMS) == expected(versions[1])


def test_sleep_ends_the_workers_and_they_wake_with_the_latest_weights(qwen, versions):
    with engines.start(qwen, mode="plain") as llm:
        token_ids(llm, PROMPTS, PARAMS)
        (worker,) = llm.stats()["workers"]
        llm.sleep()
        assert llm.is_sleeping() and not psutil.pid_exists(worker["pid"])
        stores = [p for p in Path("/proc/self/fd").iterdir() if "nebulajax-kv" in str(p.resolve())]
        assert min(path.stat().st_blocks for path in stores) == 0
        with pytest.raises(EngineError, match="wake_up"):
            llm.generate([1])
        llm.sleep(level=2)
        assert llm.update_weights(versions[0]) == 1
        llm.wake_up()
        assert token_ids(llm, PROMPTS, PARAMS) == expected(versions[0])
        assert not llm.is_sleeping() and llm.stats()["restarts"] == 0


@pytest.mark.slow
def test_an_engine_that_cannot_wake_says_why_and_sleeps_on(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    with engines.start(folder, mode="plain") as llm:
        llm.sleep()
        shutil.rmtree(folder)
        with pytest.raises(EngineError, match=r"changed or gone.*still asleep"):
            llm.wake_up()
        llm.update_weights(qwen)
        llm.wake_up()
        assert token_ids(llm, PROMPTS, PARAMS) == expected(qwen)


@pytest.mark.slow
def test_a_rounded_copy_is_made_again_and_exact_weights_are_never_rounded(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    old, new = (hf.random_model("qwen3", seed, **sizes).bfloat16() for seed in (0, 1))
    old, new_folder = hf.save(old, tmp_path / "old"), hf.save(new, tmp_path / "new")
    with engines.start(old, old, mode="colocated", depth=4, draft_quantization="int8") as llm:
        with pytest.raises(ConfigError, match="weight_dtype=float32"):
            llm.update_weights(arrays_of(new_folder))
        llm.update_weights(new.state_dict())
        outputs = engines.outputs(llm, PROMPTS, greedy(60))
    assert [output.token_ids for output in outputs] == expected(new_folder, greedy(60))
    assert outputs[0].num_accepted_tokens > outputs[0].num_rejected_tokens


def test_copies_go_with_their_owner_and_those_of_a_killed_process_with_the_next(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    abandoned = tmp_path / f"nebulajax-weights-{os.getuid()}-x"
    abandoned.mkdir()
    (abandoned / "in-use").touch()
    kept = [OwnCopy(is_for_a_cluster=False), OwnCopy(is_for_a_cluster=False)]
    assert set(tmp_path.iterdir()) == {copy.path for copy in kept}
    kept.clear()
    gc.collect()
    assert not list(tmp_path.iterdir())
