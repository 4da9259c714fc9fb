"""Times Tunix's own sampler beside ours, on the same weights, prompts and settings."""

from typing import Any

import jax
import numpy as np
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.rl.rollout import base_rollout, vanilla_rollout

from nebulajax.errors import ConfigError
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.rollouts.tunix import TunixRollout
from nebulajax.tools.bench.turns import by_turns

_GROUP = 8
_SYSTEM = {"role": "system", "content": "Be brief."}


def measure_tunix(
    requests: int, tokens: int, repeats: int, *, model: str, **options: Any
) -> dict[str, Any]:
    """Groups of answers to the example's questions, in float32. The ratio is of Tunix's time."""
    checkpoint = open_checkpoint(model)
    if checkpoint.config["model_type"] != "llama" or not checkpoint.folder:
        raise ConfigError("Tunix is measured on a Llama in safetensors, such as SmolLM2.")
    spec = checkpoint.weights.spec
    attention = spec.attentions[0]
    assert attention.rope
    sizes = {"num_layers": len(spec.layers), "num_kv_heads": attention.kv_heads}
    sizes["head_dim"] = attention.head_dim
    config = llama.ModelConfig(
        vocab_size=spec.vocab_size,
        embed_dim=spec.hidden_size,
        hidden_dim=checkpoint.config["intermediate_size"],
        num_heads=attention.heads,
        rope_theta=attention.rope.theta,
        norm_eps=spec.norm_epsilon,
        weight_tying=spec.tied_embeddings,
        **sizes,
    )
    actor = llama_params.create_model_from_safe_tensors(
        str(checkpoint.folder), config, None, np.float32
    )
    loaded = checkpoint.tokenizer.loaded
    tokenizer = TokenizerAdapter(loaded)
    rounds = iter(range(2 * repeats + 2))

    def prompts() -> list[str]:
        first = 10 + next(rounds) // 2 * 7 % 80
        texts = [f"What is {first} - {index // _GROUP % 9 + 1}?" for index in range(requests)]
        chats = [[_SYSTEM, {"role": "user", "content": text}] for text in texts]
        return loaded.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    width = 32  # The least power of two that holds a prompt.
    settings = base_rollout.RolloutConfig(
        max_tokens_to_generate=tokens, max_prompt_length=width, temperature=1, return_logprobs=True
    )
    cache = base_rollout.CacheConfig(cache_size=width + tokens, **sizes)
    theirs = vanilla_rollout.VanillaRollout(actor, tokenizer, cache)
    ours = TunixRollout(
        model=model,
        rollout_actor=actor,
        tokenizer=tokenizer,
        rollout_config=settings,
        **options,
    )

    def run(rollout: base_rollout.BaseRollout) -> None:
        ours.llm.reset_prefix_cache()  # As an update would.
        jax.block_until_ready(rollout.generate(prompts(), settings).tokens)

    with ours.llm:
        return by_turns({"nebulajax": lambda: run(ours), "tunix": lambda: run(theirs)}, repeats)
