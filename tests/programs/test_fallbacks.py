"""Each of a card's fallbacks, against a stand-in that fails in that way."""

import os
import sys
from pathlib import Path

import msgspec
import pytest

from nebulajax.hardware.cards import CARDS
from nebulajax.programs import trials
from nebulajax.protocol.start import COPIES, GRAPHS, Setup
from tests import support
from tests.support import engines, hf
from tests.support.engines import greedy, random_prompt, token_ids
from tests.worker.test_runner import SETUP

pytestmark = pytest.mark.slow


@pytest.fixture
def plant(monkeypatch):
    def plant(folder, **faults):
        monkeypatch.syspath_prepend(Path(support.__path__[0], folder))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # As a worker has it.
        monkeypatch.setitem(trials._PATIENCE_S, "running", 5)  # noqa: SLF001
        monkeypatch.setattr(trials, "cached_result", lambda facts, find: find()[0])
        for name, fault in faults.items():
            monkeypatch.setenv(f"PLANTED_{name.upper()}", fault)

    return plant


@pytest.mark.parametrize(
    ("faults", "failed", "said"),
    [
        ({}, (), ""),
        ({"driver": "loses bytes", "graph_trial": "aborts"}, (GRAPHS, COPIES), "gives other bytes"),
        ({"driver": "waits"}, (COPIES,), "waits for the running job"),
        ({"driver": "hangs"}, (COPIES,), "hung while running"),
        ({"driver": "refuses"}, (COPIES,), "CUDA error 801"),
    ],
)
def test_graphs_and_direct_copies_are_used_only_if_they_pass(plant, caplog, faults, failed, said):
    plant("planted_card", **faults)
    assert trials.with_tried_kernels(SETUP).failed_trials == failed
    assert said in caplog.text and caplog.text.count("take its place") == len(failed)


def test_a_kernel_is_kept_if_it_is_its_plain_version_that_hangs(plant):
    plant("planted", plain_hang="1")
    setup = msgspec.structs.replace(SETUP, card=CARDS["v5e"], kernels="tpu", pinned_pages=0)
    verdicts = {trial.kernel: trial for trial in trials.trials_of(setup)}
    assert (verdicts["attention"].state, verdicts["attention"].fault) == ("done", "")
    assert verdicts["attention"].figures["error"] < 1e-5


@pytest.mark.parametrize("fault", ["aborts", "hangs"])
def test_a_worker_whose_graphs_fail_restarts_once_with_the_default_ones(
    qwen, plant, monkeypatch, caplog, fault
):
    plant("planted_card", warm_up=fault)
    wants = property(lambda setup: GRAPHS not in setup.failed_trials)
    monkeypatch.setattr(Setup, "wants_whole_graphs", wants)
    prompt = random_prompt(9)
    with engines.start(qwen, worker_timeout_s=1.5, max_target_batch=2, max_model_len=64) as llm:
        assert token_ids(llm, [prompt], greedy(6)) == [hf.greedy(qwen, prompt, 6, ignore_eos=True)]
    assert caplog.text.count("with XLA's default CUDA graphs") == 1
