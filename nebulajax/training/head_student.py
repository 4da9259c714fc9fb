"""A new DSpark head as a student. Each step fills blocks at anchors drawn from the answers."""

import heapq
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from nebulajax.kernels.dense import DenseBlockOps
from nebulajax.kernels.dequantize import dequantize
from nebulajax.models.drafters import dflash
from nebulajax.models.drafters.dflash.head import BlockHead
from nebulajax.models.loading.checkpoint import Checkpoint, open_checkpoint
from nebulajax.models.quantization.quantized import Quantized
from nebulajax.models.spec import EMBEDDING, HEAD
from nebulajax.training import folder as files
from nebulajax.training.answers import scan
from nebulajax.training.batches import TrainingBatch, TrainingBatches
from nebulajax.training.export import write_tensors
from nebulajax.training.student import FROZEN, Figures, Tensors, divergences
from nebulajax.training.tapping import Tapper

_TAPS = 5
_MARKOV_RANK = 256
_TOKENS_AN_ANCHOR = 8  # So a step has about as many slots as its batch has tokens.
_FADING_SLOTS = 4  # A later slot counts only if all before it are accepted, so it weighs less.
_START_DEVIATION = 0.02
_FITTED_ANSWERS = 16


class _Blocks(NamedTuple):
    batch: TrainingBatch
    states: Float[np.ndarray, "tokens taps hidden"]
    anchors: Int[np.ndarray, " blocks"]  # The place of each one's last committed token.


def head_config(target: Checkpoint, layers: int) -> dict[str, Any]:
    """As DeepSeek's checkpoints have it."""
    spec = target.weights.spec
    own = spec.attentions[0]
    count = len(spec.layers)
    return {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": spec.hidden_size,
        "intermediate_size": 3 * spec.hidden_size,
        "num_attention_heads": own.heads,
        "num_key_value_heads": own.kv_heads,
        "head_dim": own.head_dim,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.max_positions,
        "rope_theta": 1e6,
        "num_target_layers": count,
        "target_layer_ids": sorted({count * (nth + 1) // _TAPS - 1 for nth in range(_TAPS)} - {-1}),
        "block_size": files.HEAD_BLOCK,
        "mask_token_id": min(target.eos_token_ids, default=0),  # No anchor is ever that.
        "markov_rank": _MARKOV_RANK,
        "input_embedding_scale": spec.embedding_scale,
        "output_multiplier": spec.logit_scale,
        "final_logit_softcapping": spec.logit_cap,
    }


class HeadStudent:
    relative_rate = 0.05

    def __init__(self, run: files.Run, longest: int) -> None:
        target = open_checkpoint(run.training.start)
        self._asking = run.asking
        weights = target.weights
        self._config = head_config(target, run.training.layers or 1)
        spec = dflash.read_spec(self._config, weights.spec)
        assert spec.head is not None
        self._spec = spec.replace(taps=spec.head.taps, tied_embeddings=weights.spec.tied_embeddings)
        self._tapper = Tapper(weights, spec.head.taps.layers, longest)
        self._dtype = np.dtype("float32" if weights.dtype == "float32" else "bfloat16")
        generator = np.random.default_rng(run.asking.seed)

        def start(name: str, shape: tuple[int, ...]) -> Any:
            if name in (EMBEDDING, HEAD, "model.norm.weight"):
                own = weights.read(name, shape)
                return dequantize(own) if isinstance(own, Quantized) else own
            if len(shape) == 1:
                return np.full(shape, "norm" in name)
            return generator.standard_normal(shape, np.float32) * _START_DEVIATION

        shapes = self._spec.tensor_shapes()
        self.tensors = {name: np.asarray(start(name, shapes[name]), np.float32) for name in shapes}

    def prepare(self, batch: TrainingBatch, step: int) -> _Blocks:
        generator = np.random.default_rng([self._asking.seed, step])
        anchors = generator.permutation(np.flatnonzero(batch.is_taught))
        return _Blocks(batch, self._states(batch), np.resize(anchors, _anchors_in(batch)))

    def loss(self, tensors: Tensors, blocks: Any) -> tuple[Float[Array, ""], Figures]:
        logits, confidences, slots = self._fill(tensors, blocks)
        agrees = logits.argmax(axis=1) == slots.top_ids[:, 0]
        kl = divergences(logits, slots)
        ours = jnp.take_along_axis(jax.nn.log_softmax(logits), slots.top_ids, axis=1)
        loss = kl
        chance = jnp.minimum(jnp.exp(ours), jnp.exp(slots.top_logprobs)).sum(axis=1)
        if not self._asking.temperature:  # Only the likeliest token is ever accepted.
            loss = (kl - ours[:, 0]) / 2
            chance = agrees
        odds = jax.scipy.special.logit(confidences.clip(1e-6, 1 - 1e-6))
        loss += optax.sigmoid_binary_cross_entropy(odds, jax.lax.stop_gradient(chance * 1.0))
        fading = jnp.exp(-(jnp.arange(len(kl)) % self._spec.block) / _FADING_SLOTS)
        figures = kl.mean(where=slots.is_taught), agrees.mean(where=slots.is_taught)
        return jnp.average(loss, weights=fading * slots.is_taught), figures

    def write(self, folder: Path, tensors: Tensors, batches: TrainingBatches) -> None:
        own = {
            name: np.asarray(e, self._dtype) for name, e in tensors.items() if name not in FROZEN
        }
        stored = {
            name: jnp.asarray(own.get(name, each), jnp.float32) for name, each in tensors.items()
        }
        files.write_json(folder / files.FIT, self._fit(folder, stored, batches))
        files.write_json(folder / "config.json", self._config)
        write_tensors(folder, {name.removeprefix("model."): each for name, each in own.items()})

    def _states(self, batch: TrainingBatch) -> Float[np.ndarray, "tokens taps hidden"]:
        sequences = (
            batch.token_ids[batch.sequences == 1 + n] for n in range(batch.sequences.max())
        )
        states = np.concatenate(
            [self._tapper.states_of(tuple(each.tolist())) for each in sequences]
        )
        return np.pad(states, ((0, len(batch.token_ids) - len(states)), (0, 0), (0, 0)))

    def _fill(self, tensors: Tensors, blocks: Any) -> tuple[Float[Array, "slots vocab"], Any, Any]:
        """Each slot's logits after the true token before it, its confidence, and its lesson."""
        model = BlockHead(self._spec, tensors, jnp.float32)
        (batch, states, anchors) = blocks
        own = batch.sequences[anchors, None]
        within = jnp.arange(self._spec.block)
        is_before = jnp.arange(len(states)) < anchors[:, None]
        ops: Any = DenseBlockOps((batch.sequences == own) & is_before)
        assert model.projector is not None
        features = model.projector([*states.astype(jnp.float32).swapaxes(0, 1)], ops)
        empty = [None] * len(model.layers)
        _, context = model.read(batch.token_ids, batch.positions, empty, ops, features)
        token_ids = jnp.where(within > 0, model.own.mask_token, batch.token_ids[anchors, None])
        positions = batch.positions[anchors, None] + within
        hidden = model.states(token_ids.ravel(), positions.ravel(), context, ops)[0][-1]
        places = (anchors[:, None] + within).ravel()
        slots = jax.tree.map(lambda column: column.at[places].get(mode="clip"), batch)
        is_own = (slots.sequences == jnp.repeat(own, len(within))) & (places < len(states))
        found = model.after(slots.token_ids, hidden, model.logits(hidden, ops), ops)
        return *found, slots._replace(is_taught=slots.is_taught & is_own)

    def _fit(self, folder: Path, tensors: Tensors, batches: TrainingBatches) -> list[files.Fitted]:
        """For a few of the answers that it was trained on, if they are greedy."""

        @jax.jit
        def are_right(tensors: Tensors, blocks: _Blocks) -> Bool[Array, " slots"]:
            logits, _, slots = self._fill(tensors, blocks)
            return (logits.argmax(axis=1) == slots.top_ids[:, 0]) & slots.is_taught

        asking = self._asking
        fitted = []
        answers = (each for each, *_ in scan(folder / files.ANSWERS))
        greedy = (e for e in answers if not (asking.temperature or e.number % asking.samples))
        for answer in heapq.nsmallest(_FITTED_ANSWERS, greedy, key=lambda each: each.number):
            batch = batches.batch_of([answer])
            runs = list[int]()
            anchors = np.flatnonzero(batch.is_taught)[1:]
            size = _anchors_in(batch)
            for first in range(0, len(anchors), size):
                blocks = _Blocks(batch, self._states(batch), np.resize(anchors[first:], size))
                runs += (
                    are_right(tensors, blocks)
                    .reshape(size, -1)
                    .cumprod(axis=1)
                    .sum(axis=1)
                    .tolist()
                )
            fitted.append(files.Fitted(answer.prompt, runs[: len(anchors)]))
        return fitted


def _anchors_in(batch: TrainingBatch) -> int:
    return -(-len(batch.token_ids) // _TOKENS_AN_ANCHOR)
