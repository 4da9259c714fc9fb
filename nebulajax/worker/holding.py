"""Loads a worker's models, and changes their weights and adapters when the engine says so."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nebulajax.errors import one_line
from nebulajax.models.loading.weights import Weights
from nebulajax.protocol.messages import Role
from nebulajax.protocol.start import Held, Hold
from nebulajax.worker.model import DeviceModel

Models = Mapping[Role, DeviceModel]


def load_models(
    models: Models,
    changed: Mapping[Role, Weights],
    on_progress: Callable[[float], None] = lambda done: None,
) -> None:
    """Loads those that lack their weights: the `changed` ones, or else their setups'."""
    setups = {role: model.programs.setup.with_weights(changed) for role, model in models.items()}
    outdated = [
        role for role in reversed(Role) if role in models and models[role].loaded != setups[role]
    ]
    for role in outdated:  # All of them first, since a draft may hold on to its target's arrays.
        models[role].unload()

    def note(index: int, done: float) -> None:
        on_progress((index + done) / len(outdated))

    for index, role in enumerate(outdated):
        offered: Mapping[str, Any] = models[Role.TARGET].shareable if Role.TARGET in models else {}
        models[role].load(setups[role], functools.partial(note, index), offered)


def hold(models: Models, order: Hold) -> Held:
    """After a failure it goes back to the weights that it had. If it cannot, it raises."""
    previous = {
        role: model.loaded.weights
        for role, model in models.items()
        if model.loaded and model.loaded != model.programs.setup
    }
    try:
        load_models(models, order.weights)
        target = models.get(Role.TARGET)
        if target and list(target.adapters) != order.adapters:
            target.load_adapters(order.adapters)
    except Exception as error:
        reason = one_line(error)
    else:
        return Held(order.number)
    load_models(models, previous)  # Here the traceback no longer holds what was half loaded.
    return Held(order.number, reason)
