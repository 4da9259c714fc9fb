import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nebulajax.rollouts.policy import PolicyModel
from tests.support import adapters, hf
from tests.support.engines import random_prompt


def test_its_logprobs_are_those_of_transformers(qwen):
    policy = PolicyModel(qwen)
    token_ids = np.array([random_prompt(20, seed) for seed in range(2)])
    positions = np.array([[1, 7], [12, 19]])
    expected = [
        adapters.logprobs(hf.load(qwen), ids.tolist())[places - 1, ids[places]]
        for ids, places in zip(token_ids, positions, strict=True)
    ]
    found = policy.logprobs(policy.initial_params(), token_ids, positions)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_example_runs_and_its_sampler_agrees_with_its_trainer():
    example = Path(__file__).parents[2] / "docs/examples/grpo.py"
    said = subprocess.check_output([sys.executable, example, "--steps=2"], text=True)
    gaps = [float(line.split()[-1]) for line in said.splitlines() if line.startswith("Step")]
    assert len(gaps) == 2 and max(gaps) <= 1e-4
