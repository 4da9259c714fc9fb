"""Trains the draft of a run's folder, from its last checkpoint if it has one.

It is a process of its own, so that the device is free again for the engine afterwards.
"""

import functools
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array

from nebulajax.hardware.processes import exit_with_parent
from nebulajax.text import transformers_import
from nebulajax.text.progress import progress
from nebulajax.training import folder as files
from nebulajax.training.batches import TrainingBatches, feed
from nebulajax.training.head_student import HeadStudent
from nebulajax.training.student import FROZEN, DraftStudent, Figures, Student, Tensors

_WARM_UP = 0.05


def train_step(
    student: Student, optimizer: Any, state: dict[str, Any], frozen: Tensors, batch: Any
) -> tuple[dict[str, Any], Figures]:
    def loss(weights: Tensors) -> tuple[Array, Figures]:
        return student.loss({**frozen, **weights}, batch)

    gradients, figures = jax.grad(loss, has_aux=True)(state["weights"])
    updates, moments = optimizer.update(gradients, state["optimizer"], state["weights"])
    weights = optax.apply_updates(state["weights"], updates)
    return {"weights": weights, "optimizer": moments}, figures


def make_optimizer(student: Student, learning_rate: float | None, steps: int) -> Any:
    matrices = [each for each in student.tensors.values() if each.ndim == 2]
    size = np.median([np.std(each, dtype=np.float64) for each in matrices])
    peak = learning_rate or student.relative_rate * float(size)
    warm_up = int(_WARM_UP * steps) + 1

    def rate(step: Array) -> Array:
        return peak * jnp.minimum((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))

    return optax.chain(optax.clip_by_global_norm(1), optax.adam(rate, b2=0.99))


def train(folder: Path, checkpoint_every_s: float) -> None:
    run = files.read_run(folder)
    source = TrainingBatches(folder / files.ANSWERS, run.training.batch_tokens, run.asking.seed)
    student: Student = (
        HeadStudent(run, len(source[0].token_ids)) if run.training.head else DraftStudent(run)
    )
    tensors = student.tensors
    frozen = {name: jnp.asarray(tensors.pop(name)) for name in FROZEN if name in tensors}
    batches, steps = feed(source, run.training.epochs, run.asking.seed)
    optimizer = make_optimizer(student, run.training.learning_rate, steps)
    weights = {name: jnp.array(tensors.pop(name)) for name in list(tensors)}
    state = {"weights": weights, "optimizer": optimizer.init(weights)}
    history: list[list[float]] = []
    step = jax.jit(functools.partial(train_step, student, optimizer), donate_argnums=0)

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager((folder / files.CHECKPOINTS).resolve(), options=options) as manager:
        if (latest := manager.latest_step()) is not None:
            wanted = {"state": ocp.args.StandardRestore(state), "place": ocp.args.JsonRestore()}
            restored = manager.restore(latest, args=ocp.args.Composite(**wanted))
            state = restored["state"]
            history = restored["place"]["history"]
            batches.set_state(restored["place"]["data"])
        saved_s = time.monotonic()
        left = range(len(history) + 1, steps + 1)
        for done in (bar := progress("Training", left, total=steps, initial=len(history))):
            state, figures = step(state, frozen, student.prepare(next(batches), done))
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
    student.write(folder, {**frozen, **state["weights"]}, source)


if __name__ == "__main__":
    transformers_import.hides_torch = True
    exit_with_parent(int(sys.argv[1]))
    train(Path(sys.argv[2]), float(sys.argv[3]))
