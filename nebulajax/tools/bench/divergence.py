"""How far a model's predictions lie from those that llama.cpp saved for another.

`llama-perplexity --kl-divergence-base` saves chunks of tokens and, for the second half of each,
log-probabilities in 16 bits. This takes the same mean over the same places as that program does.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.kernels.paged import cache_shapes
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.select import select_kernels
from nebulajax.kv.pages import pages_for
from nebulajax.models.decoder import Decoder
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS
from nebulajax.programs.loading import load_model
from nebulajax.programs.passes import run_model
from nebulajax.protocol.start import Setup
from nebulajax.tools.bench.saved_logits import read_saved

_FLOOR = -16  # Less likely tokens are not told apart in the file.


def measure(setup: Setup, path: str) -> dict[str, float]:
    chunks, saved = read_saved(path, setup.weights.spec.vocab_size)
    kernels = select_kernels(setup.card, setup.kernels, is_exact=setup.is_exact)
    model = load_model(setup.weights, kernels, setup.dtype, lambda _: None)
    size = chunks.shape[1]
    pages = pages_for(size)
    shapes = cache_shapes(model.spec, kernels, setup.kv_dtype or setup.dtype, pages)

    @jax.jit
    def predict(model: Decoder, tokens: Int[Array, " size"]) -> Float[Array, "size/2-1 vocab"]:
        batch = Ragged(jnp.array([0]), jnp.array([size]), 1 + jnp.arange(pages)[None])
        layers = [jnp.zeros(each.shape, each.dtype) for each in shapes]
        hidden, _, ops = run_model(model, layers, tokens, batch, kernels, PREFILL_TILE_TOKENS)
        return jax.nn.log_softmax(model.logits(hidden, ops)[size // 2 : -1])

    divergences: list[Any] = []
    agreements: list[Any] = []
    for tokens, true in zip(chunks, saved, strict=True):
        ours = np.asarray(predict(model, tokens))
        divergences += [*(np.exp(true) * (true - ours)).sum(axis=1, where=true > _FLOOR)]
        agreements += [*(true.argmax(axis=1) == ours.argmax(axis=1))]
    return {
        "tokens": len(divergences),
        "mean_kl_divergence": float(np.mean(divergences)),
        "standard_error": float(np.std(divergences) / len(divergences) ** 0.5),
        "same_top_token": float(np.mean(agreements)),
    }


if __name__ == "__main__":
    setup = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Setup)
    sys.stdout.buffer.write(msgspec.json.encode(measure(setup, sys.argv[1])))
