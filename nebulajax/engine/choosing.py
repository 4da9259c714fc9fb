"""For a model that is named alone: tries deployments from the best down, until one fits."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from nebulajax.config import check_options
from nebulajax.engine.settling import settle_quietly
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import GIB
from nebulajax.hardware.discovery import Machine, inspect_machine
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.drafters import mtp
from nebulajax.planning.choice import span_of, usual_draft
from nebulajax.planning.models import Model, open_models
from nebulajax.planning.placement import place_workers
from nebulajax.planning.plan import HostState, Planner
from nebulajax.protocol.messages import Role

_log = logging.getLogger(__name__)

Options = dict[str, Any]

_SPECULATING = {"draft_model", "draft_workers", "lookup"}
_PLACING = {"mode", "draft_workers", "target_workers", "target_devices", "worker_devices"}
_USEFUL_CONTEXT = 8192  # Speculation and large batches give way to so many tokens of KV.


def choose_options(given: Mapping[str, Any], machine: Machine | None = None) -> Options:
    """Whatever is `given` stays. If nothing fits, the engine's start says why."""
    given = {n: e for n, e in check_options(given).items() if (n, e) != ("dtype", "auto")}
    machine = machine or inspect_machine(given.get("platform", "auto"))
    alone = {name: each for name, each in given.items() if name not in _SPECULATING | _PLACING}
    alone |= {"mode": "plain", "target_devices": given.get("target_devices", 1)}
    target = open_models(settle_quietly(None, alone, machine))[Role.TARGET]
    chosen, passed_over = dict[str, Any](), dict[str, None]()
    for chosen in _candidates(given, target, machine):
        try:
            _require_room(chosen | given, target, machine)
            break
        except ConfigError as error:
            if draft := chosen.get("draft_model"):
                passed_over.setdefault(f"Passed over the draft {draft}. {error}")
    for reason in [*passed_over][-1:] if "draft_model" not in chosen else ():
        _log.warning("%s", reason)
    flags = " ".join(f"--{name}={each}" for name, each in chosen.items() if name not in given)
    cards = (
        f"{len(machine.devices)} x {machine.devices[0].card.name}" if machine.devices else "the CPU"
    )
    _log.warning("For %s, chose %s", cards, flags or "the defaults")
    return chosen | given


def _candidates(given: Options, target: Model, machine: Machine) -> Iterator[Options]:
    drafts: list[Any] = [given.get("draft_model")]
    is_open = not given.keys() & _SPECULATING and given.get("depth") != 0
    # A draft cannot share the cards of a target that spans several, and is not worth a copy of it.
    span = _span(given, target, machine)
    has_room = span == 1 or ("target_devices" not in given and len(machine.devices) % span > 0)
    if is_open := is_open and given.get("mode") != "plain" and has_room:
        own = mtp.recognizes(target.checkpoint.config) and given["model"]
        drafts = [*filter(None, [own, usual_draft(given["model"])]), None]
    for draft in drafts:
        speculation = {"draft_model": draft} if draft else {}
        if machine.devices:
            yield from (speculation | each for each in _layouts(given, target, machine, draft))
        else:
            speculation |= {"draft_quantization": "int8"} if draft and is_open else {}
            yield speculation | ({"lookup": True} if is_open else {})


def _span(given: Options, target: Model, machine: Machine) -> int:
    smallest = min((each.free_bytes for each in machine.devices), default=0)
    needed = min(span_of(target.weight_bytes, smallest), len(machine.devices))
    return given.get("target_devices") or needed or 1


def _layouts(given: Options, target: Model, machine: Machine, draft: Any) -> Iterator[Options]:
    """Copies of the model on all the cards, each with its rounds on the device if it can."""
    smallest, cards = min(each.free_bytes for each in machine.devices), len(machine.devices)
    span = _span(given, target, machine)
    is_pooled = given.get("lookup") or (draft and span > 1) or "draft_workers" in given
    layout: Options = {"mode": "pooled" if is_pooled else "colocated" if draft else "plain"}
    if not any(map(given.get, _PLACING)):
        workers = max((cards - bool(draft and is_pooled)) // span, 1)
        layout |= {"target_devices": span, "target_workers": workers}
    if any(each.card.is_before_ampere for each in machine.devices):
        layout |= {"kernels": "xla", "dtype": "float32"}
    # On a TPU, a large batch would shorten the context.
    is_large = (smallest > 60 * GIB or not draft) and machine.platform != "tpu"
    for rows in (256, 64, 16) if is_large else (32, 16):
        yield layout | {"max_target_batch": rows}


def _require_room(options: Options, target: Model, machine: Machine) -> None:
    config = settle_quietly(None, options, machine)
    workers = Planner(config).plan_workers(
        HostState(machine=machine), place_workers(config, machine)
    )
    limits = workers[-1].lanes[Role.TARGET].limits
    useful = min(_USEFUL_CONTEXT, config.max_model_len or target.weights.spec.max_positions)
    if machine.devices and not config.kv_tokens and limits.pages * PAGE_TOKENS < useful:
        raise ConfigError(f"It would leave KV for only {limits.pages * PAGE_TOKENS} tokens.")
