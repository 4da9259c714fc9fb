"""A model as a plain function of its weights, for a trainer that has none of its own."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.errors import ConfigError
from nebulajax.kernels.dense import DenseOps
from nebulajax.models.decoder import Decoder
from nebulajax.models.loading.checkpoint import open_checkpoint

Params = Mapping[str, Array]


class PolicyModel:
    """Its weights are float32, under Hugging Face's names, as `LLM.update_weights` takes them."""

    def __init__(self, model: str) -> None:
        self._weights = open_checkpoint(str(model)).weights
        spec = self._spec = self._weights.spec
        is_dense = all(layer.attention and not layer.experts for layer in spec.layers)
        if self._weights.schemes or not is_dense or spec.norm_offset:
            raise ConfigError(
                f"{model} is not a plain Llama, Mistral, Qwen2, Qwen3, Phi or Granite of 16 or 32 "
                "bits; train it with a model of your own."
            )

    def initial_params(self) -> dict[str, Array]:
        return {name: jnp.asarray(np.float32(tensor)) for name, tensor in self._weights.tensors()}

    def logprobs(
        self,
        params: Params,
        token_ids: Int[Array, "batch length"],
        positions: Int[Array, "batch scored"],
        temperature: float = 1,
    ) -> Float[Array, "batch scored"]:
        """Of the token at each of `positions`, given those before it. Pad on the right."""
        model = Decoder(self._spec, params, jnp.float32)
        length = token_ids.shape[1]
        ops: Any = DenseOps(jnp.zeros(length, jnp.int32))

        def of_one(token_ids: Int[Array, " length"], positions: Int[Array, " scored"]) -> Array:
            hidden, _ = model(token_ids, jnp.arange(length), [None] * len(model.layers), ops)
            logprobs = jax.nn.log_softmax(model.logits(hidden[positions - 1], ops) / temperature)
            return jnp.take_along_axis(logprobs, token_ids[positions, None], axis=1)[:, 0]

        return jax.vmap(of_one)(token_ids, positions)
