"""Logits through the ordinary loader and paged KV."""

import jax
import jax.numpy as jnp
import numpy as np

from nebulajax.hardware.cards import CPU
from nebulajax.kernels.dequantize import dequantize
from nebulajax.kernels.paged import cache_shapes
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.select import select_kernels
from nebulajax.kv.device import zeros_like
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.loading.weights import Weights
from nebulajax.models.quantization.quantized import Quantized
from nebulajax.programs.loading import load_model
from nebulajax.programs.passes import run_model

CHUNK = 20


def our_logits(name, token_ids, kernels="auto", dtype="float32", kv_dtype=None, is_exact=True):
    """In chunks, so that later tokens read earlier ones from shuffled pages, or a ring."""
    kernels = select_kernels(CPU, kernels, is_exact=is_exact)
    weights = name if isinstance(name, Weights) else open_checkpoint(str(name)).weights
    model = load_model(weights, kernels, dtype, lambda share: None)
    cache = zeros_like(cache_shapes(weights.spec, kernels, kv_dtype or model.dtype, 1, (3, 3)))

    @jax.jit
    def step(model, cache, chunk, start):
        batch = Ragged(start[None], jnp.array([CHUNK]), jnp.array([[3, 1, 2, 4]]))
        hidden, cache, ops = run_model(model, cache, chunk, batch, kernels, 8)
        return model.logits(hidden, ops), cache

    chunks = []
    for start in range(0, len(token_ids), CHUNK):
        logits, cache = step(
            model, cache, np.array(token_ids[start : start + CHUNK]), np.int32(start)
        )
        chunks.append(logits)
    return np.concatenate(chunks)


def widened(tensor):
    """In float32, with a quantized matrix's inputs in their own order."""
    if not isinstance(tensor, Quantized):
        return tensor.astype(np.float32)
    weights = np.asarray(jax.jit(dequantize)(tensor))
    return weights if tensor.order is None else weights[:, np.argsort(tensor.order)]


def divergence(true_logits, logits):
    """The mean KL divergence, in nats."""
    true, ours = (np.asarray(jax.nn.log_softmax(each)) for each in (true_logits, logits))
    return (np.exp(true) * (true - ours)).sum(axis=1).mean()
