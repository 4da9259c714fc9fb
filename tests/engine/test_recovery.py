"""Real workers die, hang, come and go, and no token changes."""

import asyncio
import os
import shutil
import signal
import sys

import psutil
import pytest
import safetensors.torch

from nebulajax import ConfigError, EngineError, SamplingParams
from nebulajax.engine import host, supervisor
from nebulajax.engine.spare import SpareWorker
from tests.support import engines, hf
from tests.support.engines import eventually, greedy, outputs, random_prompt, token_ids

PARAMS = SamplingParams(max_tokens=60, seed=3, ignore_eos=True)
STUCK = "from nebulajax.worker.process import *; Process(sys.argv[1:]).serve(Start, {})"


def run_workers_as(patch, script):
    command = [sys.executable, "-c", script]
    patch.setattr(host, "python_command", lambda _, *arguments: [*command, *map(str, arguments)])
    patch.setattr(SpareWorker, "take", lambda *_: None)


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return tmp_path_factory.mktemp("traps")


@pytest.fixture(scope="module")
def trapped(qwen, traps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAPS", str(traps))
        run_workers_as(patch, "from tests.support import trapped_worker; trapped_worker.main()")
        patch.setattr(supervisor, "_STEADY_S", 0)
        options = {"draft_workers": 2, "target_workers": 2, "policy": "paper"}
        with engines.start(qwen, qwen, depth=5, worker_timeout_s=1.5, **options) as llm:
            token_ids(llm, [random_prompt(50)] * 16, PARAMS)
            yield llm


def states(llm):
    return [worker["state"] for worker in llm.stats()["workers"]]


def streamed(llm, prompts, params, in_mid_stream):
    async def read():
        tokens, pending = [[] for _ in prompts], [in_mid_stream]
        async for delta in llm.stream(prompts, params):
            tokens[delta.prompt_index] += delta.token_ids
            if pending and len(tokens[0]) > 5:
                await asyncio.to_thread(pending.pop())
        return tokens

    return asyncio.run(read())


@pytest.mark.parametrize(
    "sent",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["kill", "stop"],
)
@pytest.mark.parametrize("moment", ["prefill", "job", "restore", "write-back"])
def test_a_draft_and_a_target_die_and_every_stream_is_as_it_was(
    trapped, traps, plain, moment, sent
):
    prompts = [random_prompt(30 + 9 * n, seed=len(moment) * sent) for n in range(8)]
    before = trapped.stats()
    for role in ("draft", "target"):
        (traps / "new").write_text(str(int(sent)))
        (traps / "new").rename(traps / f"{role} {moment}")
    assert token_ids(trapped, prompts, PARAMS) == token_ids(plain, prompts, PARAMS)
    assert not list(traps.iterdir())
    eventually(lambda: trapped.stats()["restarts"] >= before["restarts"] + 2)
    eventually(lambda: states(trapped) == ["ready"] * 4)
    after = trapped.stats()
    assert after["host_pages_in_use"] == 0
    # The target is its own draft, so only wrong draft KV would be rejected.
    accepted, proposed = (after[k] - before[k] for k in ("accepted_tokens", "proposed_tokens"))
    assert accepted >= 0.97 * proposed > 0
    gone = {w["pid"] for w in before["workers"]} - {w["pid"] for w in after["workers"]}
    assert len(gone) >= 2 and not any(map(psutil.pid_exists, gone))


def test_a_worker_moves_to_the_other_pool_in_mid_stream(trapped, plain):
    prompts, params = [random_prompt(n) for n in range(10, 22)], greedy(250)
    tokens = streamed(trapped, prompts, params, lambda: trapped.remove_worker(3))
    assert tokens == token_ids(plain, prompts, params)
    with pytest.raises(ConfigError, match="No other target worker is ready"):
        trapped.remove_worker(2)
    with pytest.raises(ConfigError, match="no worker 3 to remove; there are 0, 1, 2"):
        trapped.remove_worker(3)
    assert trapped.add_worker("draft") == 4
    assert token_ids(trapped, prompts, params) == tokens
    workers = trapped.stats()["workers"]
    assert [each["role"][0] for each in workers] == list("ddtd") and workers[-1]["busy_s"] > 0


def test_what_cannot_be_added_is_refused(plain):
    with pytest.raises(ConfigError, match="no draft"):
        plain.add_worker("draft")
    with pytest.raises(ConfigError, match="draft or target"):
        plain.add_worker("both")


@pytest.fixture(scope="module")
def fragile(qwen, tmp_path_factory):
    """The target's embedding of token 200 is NaN."""
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("fragile") / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][200] = float("nan")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with engines.start(folder, qwen, depth=5, outage_timeout_s=1) as llm:
        yield llm


def kill(llm, index):
    os.kill(llm.stats()["workers"][index]["pid"], signal.SIGKILL)


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5}, {"logprobs": 1}])
def test_a_request_whose_logits_are_not_finite_fails_alone(fragile, plain, options):
    params = greedy(4, seed=0, **options)
    good, bad = outputs(fragile, [[1, 2, 3], [1, 200, 3]], params)
    assert (bad.finish_reason, bad.token_ids) == ("error", []) and "not finite" in bad.error
    assert [good.token_ids] == token_ids(plain, [[1, 2, 3]], params)


def test_a_request_ends_at_its_deadline_with_what_it_has(fragile):
    target = fragile.stats()["workers"][1]["pid"]
    os.kill(target, signal.SIGSTOP)
    (output,) = outputs(fragile, [[1]], greedy(4, timeout_s=0.1))
    os.kill(target, signal.SIGCONT)
    assert (output.finish_reason, output.token_ids) == ("timeout", [])
    eventually(lambda: fragile.stats()["host_pages_in_use"] == 0)


def test_with_no_draft_it_decodes_plainly_and_then_drafts_again(fragile, plain):
    params = greedy(40, logit_bias={200: -100})
    kill(fragile, 0)
    assert token_ids(fragile, [[1]], params) == token_ids(plain, [[1]], params)
    eventually(lambda: fragile.stats()["restarts"] and states(fragile) == ["ready"] * 2)
    before = fragile.stats()["accepted_tokens"]
    token_ids(fragile, [[1]], params)
    assert fragile.stats()["accepted_tokens"] > before


def test_with_no_target_requests_wait_for_a_bounded_time(fragile, monkeypatch):
    with monkeypatch.context() as patch:
        run_workers_as(patch, "exit(1)")
        kill(fragile, 1)
        with pytest.raises(EngineError, match="within outage_timeout_s=1"):
            outputs(fragile, [[1]], greedy(4))
        eventually(lambda: fragile.stats()["workers"][1]["pid"] is None)
    eventually(lambda: states(fragile) == ["ready"] * 2)
    assert outputs(fragile, [[1]], greedy(2))[0].finish_reason == "length"


@pytest.mark.slow
def test_a_job_that_never_ends_is_a_hang_though_the_process_answers(qwen, monkeypatch, caplog):
    run_workers_as(monkeypatch, STUCK.format("lambda start: lambda task: time.sleep(99)"))
    with engines.start(qwen, job_timeout_s=5) as llm:
        (output,) = outputs(llm, [[1]], greedy(2))
    assert "3 workers in a row died" in output.error and "job_timeout_s=5 on one" in caplog.text


@pytest.mark.slow
def test_an_update_that_hangs_a_worker_twice_is_refused(qwen, monkeypatch):
    # The same timeout covers the start, which is slow on a busy machine. So the factor is cut.
    impatient = "import nebulajax.protocol.start as start; start.LOAD_TIMEOUT_FACTOR = 1; "
    stuck = STUCK.format("lambda start: lambda task: time.sleep(99)")
    run_workers_as(monkeypatch, impatient + stuck)
    refused = pytest.raises(ConfigError, match=r"second time .* job_timeout_s=5")
    with engines.start(qwen, job_timeout_s=5) as llm, refused:
        llm.update_weights(qwen)


@pytest.mark.slow
def test_a_start_that_makes_no_progress_fails(qwen, monkeypatch):
    run_workers_as(monkeypatch, STUCK.format("lambda start: time.sleep(99)"))
    monkeypatch.setattr(supervisor, "LOAD_TIMEOUT_FACTOR", 0.01)
    with pytest.raises(EngineError, match="no progress in its start for 3 s"):
        engines.start(qwen)


def test_a_worker_never_serves_other_weights_than_the_engine_started_with(qwen, tmp_path, caplog):
    folder = shutil.copytree(qwen, tmp_path / "model")
    with engines.start(folder) as llm:
        expected = token_ids(llm, [random_prompt(50)], PARAMS)
        hf.save(hf.random_model("qwen3", seed=1), folder)
        with pytest.raises(ConfigError, match="differ from those that the engine started with"):
            llm.add_worker("target")
        os.kill(llm.stats()["workers"][0]["pid"], signal.SIGKILL)
        eventually(lambda: "model.safetensors has changed" in caplog.text)
        assert "ready" not in states(llm)
        shutil.copy(qwen / "model.safetensors", folder)
        assert token_ids(llm, [random_prompt(50)], PARAMS) == expected
