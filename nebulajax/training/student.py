"""What is trained: an ordinary draft. A head is the other kind of student."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nebulajax.kernels.dense import DenseOps
from nebulajax.models.decoder import Decoder
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.spec import EMBEDDING, HEAD
from nebulajax.training import folder as files
from nebulajax.training.batches import TrainingBatch, TrainingBatches
from nebulajax.training.export import cut, write_model

# A few prompts show few tokens, and training their rows alone would skew the rest.
FROZEN = (EMBEDDING, HEAD)

Tensors = Mapping[str, Array]
Figures = tuple[Float[Array, ""], Float[Array, ""]]  # The KL, and the share of equal choices.


class Student(Protocol):
    tensors: dict[str, np.ndarray]  # To start from. The trainer takes them out.
    relative_rate: float  # Adam's step, over the weights' own size.

    def prepare(self, batch: TrainingBatch, step: int) -> Any:
        """Its result is what `loss` is given."""

    def loss(self, tensors: Tensors, batch: Any) -> tuple[Float[Array, ""], Figures]: ...

    def write(self, folder: Path, tensors: Tensors, batches: TrainingBatches) -> None: ...


def divergences(
    logits: Float[Array, "tokens vocab"], batch: TrainingBatch
) -> Float[Array, " tokens"]:
    """The target's KL from the draft, with all but its likeliest tokens as one."""
    # The target may have more padding rows than the draft.
    theirs = jnp.where(batch.top_ids < logits.shape[1], jnp.exp(batch.top_logprobs), 0)
    ours = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.top_ids, axis=1, mode="clip")
    their_rest = jnp.maximum(1 - theirs.sum(axis=1), 0)
    our_rest = jnp.maximum(1 - jnp.where(theirs > 0, jnp.exp(ours), 0).sum(axis=1), 1e-6)
    xlogy = jax.scipy.special.xlogy
    kl = (xlogy(theirs, theirs) - theirs * ours).sum(axis=1)
    return kl + xlogy(their_rest, their_rest) - their_rest * jnp.log(our_rest)


def divergence(logits: Float[Array, "tokens vocab"], batch: TrainingBatch) -> Figures:
    agrees = logits.argmax(axis=1) == batch.top_ids[:, 0]
    return divergences(logits, batch).mean(where=batch.is_taught), agrees.mean(
        where=batch.is_taught
    )


class DraftStudent:
    def __init__(self, run: files.Run) -> None:
        self._start = open_checkpoint(run.training.start)
        self._spec, tensors = cut(self._start, run.training.layers)
        self.tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        self.relative_rate = 2e-3 if run.training.layers else 2.5e-4  # A cut one has far to go.

    def prepare(self, batch: TrainingBatch, step: int) -> TrainingBatch:
        return batch

    def loss(self, tensors: Tensors, batch: Any) -> tuple[Float[Array, ""], Figures]:
        model = Decoder(self._spec, tensors, jnp.float32)
        ops: Any = DenseOps(batch.sequences)
        hidden, _ = model(batch.token_ids, batch.positions, [None] * len(model.layers), ops)
        figures = divergence(model.logits(hidden, ops), batch)
        return figures[0], figures

    def write(self, folder: Path, tensors: Tensors, batches: TrainingBatches) -> None:
        write_model(folder, self._start, self._spec, tensors)
