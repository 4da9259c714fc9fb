"""Trains the draft of a run's folder, from its last checkpoint if it has one.

It is a process of its own, so that the device is free again for the engine afterwards.
"""

import functools
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Float

from nebulajax.hardware.processes import exit_with_parent
from nebulajax.kernels.dense import DenseOps
from nebulajax.models.checkpoint import open_checkpoint
from nebulajax.models.decoder import Decoder
from nebulajax.models.spec import ModelSpec
from nebulajax.text import transformers_import
from nebulajax.text.progress import progress
from nebulajax.tools.distill import folder as files
from nebulajax.tools.distill.batches import TrainingBatch, TrainingBatches, feed
from nebulajax.tools.distill.export import cut, write_model

# A few prompts show few tokens, and training their rows alone would skew the rest.
_FROZEN = ("model.embed_tokens.weight", "lm_head.weight")
# Adam's step, over the weights' own size. A model that was cut has much further to go.
_RELATIVE_RATE, _RELATIVE_RATE_IF_CUT = 2.5e-4, 2e-3
_WARM_UP = 0.05

Tensors = Mapping[str, Array]


def divergence(
    logits: Float[Array, "tokens vocab"], batch: TrainingBatch
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The target's KL from the draft, with all but its likeliest tokens as one. And the share of
    positions at which both would choose the same."""
    logprobs = jax.nn.log_softmax(logits)
    # The target may have more padding rows than the draft.
    theirs = jnp.where(batch.top_ids < logits.shape[1], jnp.exp(batch.top_logprobs), 0)
    ours = jnp.take_along_axis(logprobs, batch.top_ids, axis=1, mode="clip")
    their_rest = jnp.maximum(1 - theirs.sum(axis=1), 0)
    our_rest = jnp.maximum(1 - jnp.where(theirs > 0, jnp.exp(ours), 0).sum(axis=1), 1e-6)
    xlogy = jax.scipy.special.xlogy
    kl = (xlogy(theirs, theirs) - theirs * ours).sum(axis=1)
    kl += xlogy(their_rest, their_rest) - their_rest * jnp.log(our_rest)
    agrees = logits.argmax(axis=1) == batch.top_ids[:, 0]
    return kl.mean(where=batch.is_taught), agrees.mean(where=batch.is_taught)


def train_step(
    spec: ModelSpec, optimizer: Any, state: dict[str, Any], frozen: Tensors, batch: Any
) -> tuple[dict[str, Any], tuple[Array, Array]]:
    def loss(weights: Tensors) -> tuple[Array, Array]:
        model, ops = Decoder(spec, {**frozen, **weights}, jnp.float32), DenseOps(batch.sequences)
        hidden, _ = model(batch.token_ids, batch.positions, [None] * spec.layers, ops)
        return divergence(model.logits(hidden, ops), batch)

    figures, gradients = jax.value_and_grad(loss, has_aux=True)(state["weights"])
    updates, moments = optimizer.update(gradients, state["optimizer"], state["weights"])
    weights = optax.apply_updates(state["weights"], updates)
    return {"weights": weights, "optimizer": moments}, figures


def make_optimizer(training: files.Training, weights: Mapping[str, np.ndarray], steps: int) -> Any:
    size = np.median(
        [np.std(each, dtype=np.float64) for each in weights.values() if each.ndim == 2]
    )
    relative = _RELATIVE_RATE_IF_CUT if training.layers else _RELATIVE_RATE
    peak, warm_up = training.learning_rate or relative * float(size), int(_WARM_UP * steps) + 1

    def rate(step: Array) -> Array:
        return peak * jnp.minimum((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))

    return optax.chain(optax.clip_by_global_norm(1), optax.adam(rate, b2=0.99))


def train(folder: Path, checkpoint_every_s: float) -> None:
    run = files.read_run(folder)
    start, seed = open_checkpoint(run.training.start), run.asking.seed
    spec, tensors = cut(start, run.training.layers)
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    frozen = {name: jnp.asarray(tensors.pop(name)) for name in _FROZEN if name in tensors}
    source = TrainingBatches(folder / files.ANSWERS, run.training.batch_tokens, seed)
    batches, steps = feed(source, run.training.epochs, seed)
    optimizer = make_optimizer(run.training, tensors, steps)
    weights = {name: jnp.array(tensors.pop(name)) for name in list(tensors)}
    state = {"weights": weights, "optimizer": optimizer.init(weights)}
    history: list[list[float]] = []
    step = jax.jit(functools.partial(train_step, spec, optimizer), donate_argnums=0)

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager((folder / files.CHECKPOINTS).resolve(), options=options) as manager:
        if (latest := manager.latest_step()) is not None:
            wanted = {"state": ocp.args.StandardRestore(state), "place": ocp.args.JsonRestore()}
            restored = manager.restore(latest, args=ocp.args.Composite(**wanted))
            state, history = restored["state"], restored["place"]["history"]
            batches.set_state(restored["place"]["data"])
        saved_s = time.monotonic()
        left = range(len(history) + 1, steps + 1)
        for done in (bar := progress("Training", left, total=steps, initial=len(history))):
            state, figures = step(state, frozen, next(batches))
            history.append([float(each) for each in figures])
            if not np.isfinite(history[-1][0]):
                sys.exit(f"The loss at step {done} is not finite; lower --learning_rate.")
            kl, agreement = np.mean(history[-16:], axis=0)
            bar.set_postfix_str(f"KL {kl:.3f}, agreement {agreement:.1%}", refresh=False)
            if done == steps or time.monotonic() - saved_s >= checkpoint_every_s:
                place = ocp.args.JsonSave({"data": batches.get_state(), "history": history})
                manager.save(
                    done, args=ocp.args.Composite(state=ocp.args.StandardSave(state), place=place)
                )
                saved_s = time.monotonic()
    kls, agreements = zip(*history, strict=True)
    files.write_json(folder / files.HISTORY, {"kl": kls, "agreement": agreements})
    write_model(folder, start, spec, {**frozen, **state["weights"]})


if __name__ == "__main__":
    transformers_import.hides_torch = True
    exit_with_parent(int(sys.argv[1]))
    train(Path(sys.argv[2]), float(sys.argv[3]))
