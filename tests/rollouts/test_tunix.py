"""Tunix's own sampler and its GRPO learner are the oracles."""

import functools

import jax
import numpy as np
import optax
import pytest
import transformers

from nebulajax.models.flax_import import nnx
from tests.support import engines, hf

pytestmark = pytest.mark.slow
tunix = pytest.importorskip("tunix")

from tunix.generate.tokenizer_adapter import TokenizerAdapter  # noqa: E402
from tunix.models.qwen3 import model as qwen3  # noqa: E402
from tunix.models.qwen3 import params as qwen3_params  # noqa: E402
from tunix.rl import rl_cluster  # noqa: E402
from tunix.rl.grpo import grpo_learner  # noqa: E402
from tunix.rl.rollout import base_rollout, vanilla_rollout  # noqa: E402

from nebulajax.rollouts.tunix import TunixRollout  # noqa: E402

THETA = 1_000_000  # Tunix's Qwen3 uses no other.
PROMPTS = ["Once upon a time", "Hi"]
SIZES = {"max_tokens_to_generate": 10, "max_prompt_length": 32, "kv_cache_size": 64}


def actor_of(folder):
    config = qwen3.ModelConfig(
        num_layers=2,
        vocab_size=267,
        embed_dim=48,
        hidden_dim=72,
        num_heads=6,
        head_dim=16,
        num_kv_heads=2,
        rope_theta=THETA,
        norm_eps=1e-6,
    )
    return qwen3_params.create_model_from_safe_tensors(str(folder), config, dtype=np.float32)


def test_tunix_trains_through_it_and_its_rollouts_stay_those_of_tunixs_sampler(tmp_path):
    rope = {"rope_type": "default", "rope_theta": THETA}
    qwen = hf.save(hf.random_model("qwen3", rope_parameters=rope), tmp_path)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(hf.EOS_TOKEN_ID)
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=functools.partial(TunixRollout, model=qwen, depth=0, **engines.SMALL),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.sgd(0.3), eval_every_n_steps=9, max_steps=2
        ),
        rollout_config=base_rollout.RolloutConfig(**SIZES, temperature=1, return_logprobs=True),
    )
    cluster = rl_cluster.RLCluster(
        actor=actor_of(qwen), reference=actor_of(qwen), tokenizer=tokenizer, cluster_config=config
    )
    ours = cluster.rollout
    greedy = base_rollout.RolloutConfig(**SIZES, temperature=0, top_p=None)
    before = ours.generate(PROMPTS, greedy)
    assert before.tokens[1].tolist() == hf.greedy(qwen, tokenizer.encode("Hi"), 10)

    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    algorithm = grpo_learner.GRPOConfig(num_generations=4, beta=0.0)
    with mesh:
        grpo_learner.GRPOLearner(cluster, algorithm, reward).train(
            [{"prompts": np.array(PROMPTS)}] * 2
        )

    trained = nnx.clone(cluster.actor_trainer.model)
    cache = base_rollout.CacheConfig(cache_size=64, num_layers=2, num_kv_heads=2, head_dim=16)
    theirs = vanilla_rollout.VanillaRollout(trained, TokenizerAdapter(tokenizer), cache)
    found, expected = (rollout.generate(PROMPTS, greedy) for rollout in (ours, theirs))
    assert found.text == expected.text != before.text
    assert [ids.tolist() for ids in found.tokens] == [ids.tolist() for ids in expected.tokens]
    np.testing.assert_array_equal(
        found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens
    )

    sampled = ours.generate(PROMPTS[:1] * 2, config.rollout_config)
    assert sampled.text[0] != sampled.text[1]
    tokens = sampled.left_padded_prompt_tokens[:1], sampled.tokens[0][None]
    scores = theirs.get_per_token_logps(*tokens)
    np.testing.assert_allclose(sampled.logprobs[0], scores[0], atol=1e-4)
    np.testing.assert_allclose(ours.get_per_token_logps(*tokens), scores, atol=1e-4)
    ours.llm.close()
