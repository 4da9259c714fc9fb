"""Each head's logits are those of the package that defines it."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax import ConfigError
from nebulajax.config import Config
from nebulajax.kernels.paged import cache_shapes
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kv.device import zeros_like
from nebulajax.kv.features import read_features, write_features
from nebulajax.models.configs import read_config
from nebulajax.models.loading.built_in import KNOWN_CONFIGS
from nebulajax.models.loading.head_checkpoint import read_head
from nebulajax.models.loading.inventory import find_weights
from nebulajax.planning.models import open_models
from nebulajax.programs.drafters import DraftInput, propose
from nebulajax.programs.loading import load_model
from nebulajax.programs.passes import run_model
from nebulajax.protocol.messages import Role
from nebulajax.sampling.choice import argmax
from tests.models.test_methods import compressed
from tests.support import heads, hf
from tests.support.engines import random_prompt
from tests.support.parity import widened

SEEN = []


def choose(logits, *_):
    jax.debug.callback(SEEN.append, logits[0], ordered=True)
    return argmax(logits)


def models_of(pair, **options):
    return open_models(Config(model=pair.target, draft_model=pair.head, platform="cpu", **options))


@pytest.mark.parametrize("kind", heads.KINDS)
def test_logits(kind, tmp_path):
    pair, kernels, tokens = heads.Pair(kind, tmp_path), Kernels(platform="cpu"), random_prompt(33)
    models = models_of(pair, dtype="float32")
    target, head = (
        load_model(models[role].weights, kernels, "float32", lambda _: None)
        for role in (Role.TARGET, Role.DRAFT)
    )

    @jax.jit
    def draft(target, head, ids):
        batch, taps = (
            Ragged(jnp.array([0]), jnp.array([32]), jnp.array([[1, 2, 3]])),
            target.spec.taps,
        )
        caches = [
            cache_shapes(e.spec, kernels, "float32", 3, (e.spec.is_recurrent,) * 2)
            for e in (target, head)
        ]
        _, layers, ops = run_model(target, zeros_like(caches[0]), ids[:-1], batch, kernels, 64)
        features = read_features(layers[-taps.rows :], ops.slots[0], taps.size)
        rows = jnp.array([4]), jnp.zeros(1), jnp.array([48])
        draft_input = DraftInput(
            batch, ids[1:], features, *rows, choose, 4, has_own_first_pass=True
        )
        return propose(head, zeros_like(caches[1]), draft_input, kernels)

    SEEN.clear()
    done = jax.block_until_ready(draft(target, head, jnp.array(tokens)))
    jax.effects_barrier()
    assert len(SEEN) == 4
    for count, logits in enumerate(SEEN):
        expected = pair.logits(tokens, done.token_ids[0, :count].tolist())
        np.testing.assert_allclose(logits, expected, atol=2e-4)
        if kind == "dspark":
            np.testing.assert_allclose(done.confidences[0, count], pair.confidence, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mtp.*": {}}},
        compressed("pack-quantized") | {"ignore": ["lm_head", "re:.*mtp.*", "re:.*embed.*"]},
    ],
)
def test_a_head_that_its_checkpoint_left_unquantized_can_be_rounded(settings, tmp_path):
    pair = heads.Pair("mtp", tmp_path)
    plain, paths = models_of(pair)[Role.DRAFT].weights, [Path(pair.target, "model.safetensors")]
    head = find_weights(plain.spec, "safetensors", paths, settings).rounded("int8", tables=None)
    assert head.schemes
    for name in head.schemes:
        shape = head.spec.tensor_shapes()[name]
        np.testing.assert_allclose(
            widened(head.read(name, shape)), plain.read(name, shape), atol=0.01
        )


def test_a_block_head_may_call_its_layers_llamas(tmp_path):
    pair = heads.Pair("dflash", tmp_path)
    expected = models_of(pair)[Role.DRAFT].weights.spec
    hf.edit_json(tmp_path / "head" / "config.json", model_type="llama")
    assert models_of(pair)[Role.DRAFT].weights.spec == expected


@pytest.mark.parametrize("stored", ["uint8", "uint16", "float16", "bfloat16"])
def test_features_keep_16_bits_in_any_cache(stored):
    features = jnp.asarray(np.random.default_rng(0).normal(size=(3, 40)) * 1e4, jnp.bfloat16)
    slots, stores = jnp.array([17, 3, 30]), [jnp.zeros((2, 16, 2, 16), stored)] * 3
    assert (read_features(write_features(stores, slots, features), slots, 40) == features).all()


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"hidden_size": 96}, {}, "hidden size is 96, and this one's is 48"),
        ({"vocab_size": 300}, {}, "vocabulary is 300"),
        ({"num_target_layers": 36}, {}, "number of layers is 36"),
        ({"target_layer_ids": [0, 1, 9]}, {}, "hidden state 10"),
        ({"target_layer_ids": [0, 1]}, {}, "fc.weight has shape"),
        ({"markov_head_type": "rnn"}, {}, "Markov head other than vanilla"),
        ({"enable_confidence_head": False}, {}, "tensor confidence_head"),
        ({"mask_token_id": None}, {}, "mask_token_id"),
        ({"architectures": [], "speculators_model_type": "peagle"}, {}, "peagle heads"),
        ({}, {"depth": 7}, "up to 6 tokens"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(changes, options, named, tmp_path):
    pair = heads.Pair("dspark", tmp_path)
    hf.edit_json(tmp_path / "head" / "config.json", **changes)
    with pytest.raises(ConfigError, match=named):
        models_of(pair, **options)


@pytest.mark.parametrize("options", [{"target_devices": 2}, {"ray_address": "auto"}])
def test_a_head_on_several_devices_or_hosts_is_refused_with_no_weights_read(options, tmp_path):
    pair = heads.Pair("dspark", tmp_path)
    head_weights, target_weights = tmp_path.rglob("*.safetensors")
    head_weights.unlink(), target_weights.unlink()
    with pytest.raises(ConfigError, match="one machine and a target on one device"):
        models_of(pair, **options)


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 33]}}, (2, 18, 34)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}}, (2, 18, 33)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [24, 30, 36]}}, (24, 30, 36)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 17, 33]}, (1, 17, 33)),
    ],
)
def test_eagle3_taps_what_its_trainer_captured(settings, inputs):
    target = read_config(KNOWN_CONFIGS["Qwen/Qwen3-8B"])[1]
    config = KNOWN_CONFIGS["AngelSlim/Qwen3-8B_eagle3"] | settings
    assert read_head(config, target, is_target=False).head.taps.layers == inputs
