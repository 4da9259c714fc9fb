"""A target's hidden states for a sequence, by the kernels that serve it. So any target will do."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nebulajax.hardware.cards import CPU
from nebulajax.kernels.paged import cache_shapes, ops_for
from nebulajax.kernels.ragged import Ragged
from nebulajax.kernels.reference import Kernels
from nebulajax.kernels.select import select_kernels
from nebulajax.kv.device import Layers, zeros_like
from nebulajax.kv.pages import pages_for
from nebulajax.models.decoder import Decoder
from nebulajax.models.loading.weights import Weights
from nebulajax.programs.buckets import PREFILL_TILE_TOKENS
from nebulajax.programs.loading import load_model

_CHUNK_TOKENS = 128
_KEPT_SEQUENCES = 32


class Tapper:
    def __init__(self, weights: Weights, layers: Sequence[int], longest: int) -> None:
        platform = jax.default_backend()
        is_wide = platform == "cpu" or weights.dtype == "float32"
        dtype = "float32" if is_wide else "bfloat16"
        pages = pages_for(longest)
        self._kernels = select_kernels(CPU) if platform == "cpu" else Kernels(platform=platform)
        self._model = load_model(weights, self._kernels, dtype, lambda _: None)
        state_pages = (1, 1) if weights.spec.is_recurrent else (0, 0)
        shapes = cache_shapes(weights.spec, self._kernels, dtype, pages, state_pages)
        self._cache = zeros_like(shapes)
        self._layers = layers
        self._pages = 1 + np.arange(pages, dtype=np.int32)[None]
        self._step = jax.jit(self._read, donate_argnums=1)
        self.states_of = functools.lru_cache(_KEPT_SEQUENCES)(self._states_of)

    def _states_of(self, token_ids: tuple[int, ...]) -> Float[np.ndarray, "tokens taps hidden"]:
        parts = []
        for start in range(0, len(token_ids), _CHUNK_TOKENS):
            own = np.array(token_ids[start : start + _CHUNK_TOKENS], np.int32)
            batch = Ragged(jnp.array([start]), jnp.array([len(own)]), jnp.array(self._pages))
            padded = np.pad(own, (0, _CHUNK_TOKENS - len(own)))
            states, self._cache = self._step(self._model, self._cache, padded, batch)
            parts.append(np.asarray(states)[: len(own)])
        return np.concatenate(parts)

    def _read(
        self, model: Decoder, cache: Layers, token_ids: Int[Array, " tokens"], batch: Ragged
    ) -> tuple[Float[Array, "tokens taps hidden"], Layers]:
        given = (len(token_ids), batch, self._kernels, PREFILL_TILE_TOKENS)
        positions, ops = ops_for(model.spec, cache, *given)
        states, cache = model.states(token_ids, positions, cache, ops)
        return jnp.stack(model.tapped(states, self._layers, ops), axis=1), cache
