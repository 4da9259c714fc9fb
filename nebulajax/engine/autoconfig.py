"""Chooses the options that were left open for a model: its draft, its devices and its batch size.

The library and every command that serves start here, so they all choose alike.
"""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nebulajax.config import Config, check_options
from nebulajax.engine.draft_choice import DraftChoice
from nebulajax.engine.settling import settle_config, settle_quietly
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import GIB
from nebulajax.hardware.discovery import Machine, inspect_machine
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.choice import PLACEMENT_OPTIONS, span_of
from nebulajax.planning.drafts import Candidate
from nebulajax.planning.lora_options import with_lora_options
from nebulajax.planning.models import Model, open_models
from nebulajax.planning.placement import place_workers
from nebulajax.planning.plan import HostState, Planner
from nebulajax.protocol.messages import Role

_log = logging.getLogger(__name__)

Options = dict[str, Any]

_SPECULATION_OPTIONS = {"draft_model", "draft_workers", "lookup"}
# Whoever sets one of these wants pools, since no other mode reads it.
_POOL_OPTIONS = {"max_draft_batch", "policy", "draft_interval_ms", "target_interval_ms", "slack_ms"}
_USEFUL_CONTEXT = 8192  # Speculation and large batches give way to so many tokens of KV.


class _Deployment(NamedTuple):
    options: Options
    draft: Candidate | None = None  # If it was chosen here.


def resolve_config(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> tuple[Config, Machine]:
    """The config that an engine runs with, given a named config or a file, and options over it.

    A config and a cluster have their own settings, so only a model without either gets choices.
    """
    given = check_options(overrides)
    if source is not None or "model" not in given or "ray_address" in given:
        return settle_config(source, given)
    machine = inspect_machine(given.get("platform", "auto"))
    return settle_config(None, choose_options(with_lora_options(given), machine), machine)


def choose_options(given: Options, machine: Machine) -> Options:
    """Adds to `given` the best deployment that fits. If none does, the engine's start says why."""
    if given.get("dtype") == "auto":
        given = {name: value for name, value in given.items() if name != "dtype"}
    if not machine.devices and not _is_speculation_open(given):
        return _cpu_layout(given) | given

    config = _target_alone(given, machine)
    target = open_models(config)[Role.TARGET]
    drafts = DraftChoice(config, target, machine) if _is_speculation_open(given) else None
    chosen, draft = _first_that_fits(given, target, machine, drafts)
    if drafts:
        drafts.announce(draft, has_lookup="lookup" in chosen)
    flags = [f"--{name}={value}" for name, value in chosen.items() if name not in given]
    if flags:
        _log.warning("For %s, chose %s", _describe(machine), " ".join(flags))
    return chosen | given


def _first_that_fits(
    given: Options, target: Model, machine: Machine, drafts: DraftChoice | None
) -> _Deployment:
    """The first deployment that leaves KV for a useful context, or else the one with the most."""
    span = _devices_per_target(given, target, machine)
    *_, chosen = _deployments(given, machine, span, drafts=None)
    if not machine.devices and not (drafts and drafts.candidates):
        return chosen  # There is no other, and the engine's start plans it anyway.

    context = given.get("max_model_len") or target.weights.spec.max_positions
    is_context_open = bool(machine.devices) and "kv_tokens" not in given
    useful_tokens = min(_USEFUL_CONTEXT, context) if is_context_open else 0
    most_tokens = 0
    for deployment in itertools.chain(
        _deployments(given, machine, span, drafts),
        _deployments_of_one_target(given, machine, drafts),
    ):
        try:
            kv_tokens = _kv_tokens(deployment.options | given, machine)
        except ConfigError as error:
            problem = str(error)
        else:
            if kv_tokens > most_tokens:
                chosen = deployment
                most_tokens = kv_tokens
            if kv_tokens >= useful_tokens:
                break
            problem = f"It would leave KV for only {kv_tokens} tokens."
        if drafts and deployment.draft:
            drafts.pass_over(deployment.draft, problem)
    return chosen


def _is_speculation_open(given: Options) -> bool:
    """Whether the user neither set speculation up nor turned it off."""
    is_off = given.get("depth") == 0 or given.get("mode") == "plain"
    return not is_off and _SPECULATION_OPTIONS.isdisjoint(given)


def _target_alone(given: Options, machine: Machine) -> Config:
    """The config of one target with no draft, which is enough to read its sizes."""
    left_out = _SPECULATION_OPTIONS | PLACEMENT_OPTIONS
    options = {name: value for name, value in given.items() if name not in left_out}
    options["mode"] = "plain"
    options["target_devices"] = given.get("target_devices", 1)
    return settle_quietly(None, options, machine)


def _deployments(
    given: Options, machine: Machine, span: int, drafts: DraftChoice | None
) -> Iterator[_Deployment]:
    """Each deployment on all the devices, the fastest first."""

    def laid_out(speculation: Options) -> Iterator[Options]:
        options = speculation | given
        if not machine.devices:
            yield speculation | _cpu_layout(options)
            return
        for layout in _layouts(options, span, machine, has_draft="draft_model" in options):
            yield speculation | layout

    # A target that spans cards could look up only as a pool, whose rounds cost more than a run's.
    looking_up = {"lookup": True} if _is_speculation_open(given) and span == 1 else {}
    # A draft cannot share the cards of such a target, and is not worth a copy of it.
    has_spare_card = "target_devices" not in given and len(machine.devices) % span > 0
    if drafts and (span == 1 or has_spare_card):
        for draft in drafts.available():
            drafting: Options = {"draft_model": draft.name, "lookup": True}
            if draft.quantization != "none":
                drafting["draft_quantization"] = draft.quantization
            yield from (_Deployment(options, draft) for options in laid_out(drafting))
    yield from map(_Deployment, laid_out(looking_up))


def _cpu_layout(options: Options) -> Options:
    """One worker, as two would only take turns on the cores, unless the user laid them out."""
    if not (PLACEMENT_OPTIONS | _POOL_OPTIONS | {"worker_cores"}).isdisjoint(options):
        return {}
    return {"mode": _mode_for(options, span=1, cards=1, has_draft="draft_model" in options)}


def _deployments_of_one_target(
    given: Options, machine: Machine, drafts: DraftChoice | None
) -> Iterator[_Deployment]:
    """For when some cards are busy or small, or a target with a named draft nearly fills one."""
    if len(machine.devices) < 2 or not PLACEMENT_OPTIONS.isdisjoint(given):
        return
    emptiest = max(machine.devices, key=lambda device: device.free_bytes)
    one_card = dataclasses.replace(machine, devices=(emptiest,))
    yield from _deployments(given, one_card, 1, drafts)
    if "draft_model" in given:
        yield _Deployment({"mode": "pooled"})  # With the draft on a card of its own.


def _devices_per_target(given: Options, target: Model, machine: Machine) -> int:
    if "target_devices" in given:
        return given["target_devices"]
    if not machine.devices:
        return 1
    least_free_bytes = min(device.free_bytes for device in machine.devices)
    return min(span_of(target.weight_bytes, least_free_bytes), len(machine.devices))


def _layouts(given: Options, span: int, machine: Machine, *, has_draft: bool) -> Iterator[Options]:
    """Copies of the model on all the cards, each on `span` of them, from the largest batch down."""
    mode = _mode_for(given, span, len(machine.devices), has_draft=has_draft)
    layout: Options = {"mode": mode}
    if not any(given.get(name) for name in PLACEMENT_OPTIONS):
        draft_cards = 1 if has_draft and mode == "pooled" else 0
        layout["target_devices"] = span
        layout["target_workers"] = max((len(machine.devices) - draft_cards) // span, 1)
    if any(device.card.is_before_ampere for device in machine.devices):
        layout["kernels"] = "xla"
        layout["dtype"] = "float32"

    if given.get("mode") == "auto":  # The simulator sizes the batches.
        yield layout
        return
    least_free_bytes = min(device.free_bytes for device in machine.devices)
    has_memory_to_spare = least_free_bytes > 60 * GIB or not has_draft
    # On a TPU, a large batch would shorten the context.
    is_large = has_memory_to_spare and machine.platform != "tpu"
    for batch_size in (256, 64, 16) if is_large else (32, 16):
        yield layout | {"max_target_batch": batch_size}


def _mode_for(given: Options, span: int, cards: int, *, has_draft: bool) -> str:
    """Keeps each request's rounds on one device, unless something calls for pools."""
    has_placed_a_draft = "draft_model" in given and "worker_devices" in given
    if "draft_workers" in given or has_placed_a_draft:
        return "pooled"
    wants_pools = not _POOL_OPTIONS.isdisjoint(given)
    if not (has_draft or given.get("lookup")):  # `plain` would turn lookup off.
        return "pooled" if wants_pools else "plain"
    return "pooled" if span > 1 or (wants_pools and (cards > 1 or not has_draft)) else "colocated"


def _kv_tokens(options: Options, machine: Machine) -> int:
    """The tokens of KV that a target would have. Raises `ConfigError` if the models do not fit."""
    config = settle_quietly(None, options, machine)
    placement = place_workers(config, machine)
    workers = Planner(config).plan_workers(HostState(machine=machine), placement)
    return workers[-1].lanes[Role.TARGET].limits.pages * PAGE_TOKENS


def _describe(machine: Machine) -> str:
    if not machine.devices:
        return "the CPU"
    return f"{len(machine.devices)} x {machine.devices[0].card.name}"
