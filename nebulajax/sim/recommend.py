"""Recommends a deployment: Eq. 2 and 3 shortlist the candidates, and the simulator ranks them."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from nebulajax.config import Config, check_options
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CARDS, CPU, GIB, Card
from nebulajax.hardware.discovery import Machine, usable_cores
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.choice import span_of
from nebulajax.planning.drafts import sibling_of
from nebulajax.planning.models import open_models
from nebulajax.planning.profiles import FILE_VERSION, profile_of
from nebulajax.protocol.messages import Role
from nebulajax.sched.cost.pace import Pools, pace_of, tokens_per_round
from nebulajax.sched.cost.profile import Profile
from nebulajax.sim.run import simulate
from nebulajax.sim.scenario import Scenario

_log = logging.getLogger(__name__)

_DEPTHS = (1, 2, 3, 4, 6, 8)
_PER_MODE = 3
_REQUESTS_A_DEVICE = 4
_CPU_WORKER_BYTES = 2 * GIB  # Besides weights: the process, and some KV.


def shortlist(workload: Scenario, devices: int) -> list[Scenario]:
    """The most promising few of each mode, which differ in their split or their depth."""
    best: dict[str, dict[tuple[int, int | str], Scenario]] = {}
    estimated = [(_estimate(each), each) for each in _candidates(workload, devices)]
    for rate, each in sorted(estimated, key=lambda pair: -pair[0]):
        chosen = best.setdefault(each.mode, {})
        if rate and len(chosen) < _PER_MODE:
            chosen.setdefault((each.draft_workers, each.depth), each)
    if not any(best.values()):
        raise ConfigError(
            "No request fits the profile's device; lower prompt_tokens or max_tokens."
        )
    return [each for chosen in best.values() for each in chosen.values()]


def evaluate(scenario: Scenario) -> dict[str, Any]:
    """The engine options that make the deployment, and its simulated figures."""
    names = ["mode", "target_workers", "max_target_batch"]
    names += ["depth"] * (scenario.mode != "plain")
    names += ["draft_workers"] * (scenario.mode == "pooled")
    names += ["max_draft_batch"] * (scenario.mode in ("pooled", "paired"))
    figures = simulate(scenario).figures
    kept = ("tokens_per_s", "time_per_token_ms", "longest_wait_s")
    return {"options": {n: getattr(scenario, n) for n in names}} | {n: figures[n] for n in kept}


def _candidates(workload: Scenario, devices: int) -> Iterator[Scenario]:
    def batches(role: Role, tokens_a_row: int) -> list[int]:
        """Only sizes that the profile covers."""
        largest = max(workload.profile.of(role).decode[-1].tokens // tokens_a_row, 1)
        return sorted({min(2**power, largest) for power in range(11)})

    for rows in batches(Role.TARGET, 1):
        yield dataclasses.replace(
            workload,
            mode="plain" if workload.hosts == 1 else "pooled",
            draft_workers=0,
            target_workers=devices,
            depth=0,
            max_target_batch=rows,
        )
    if workload.profile.draft is None:
        return
    splits = [("colocated", 0, devices), *(("pooled", m, devices - m) for m in range(1, devices))]
    splits += [("paired", devices // 2, devices // 2)] * (devices > 1)
    splits = [each for each in splits if workload.hosts == 1 or each[0] == "pooled"]
    for (mode, drafts, targets), depth in itertools.product(
        splits, [each for each in _DEPTHS if each <= (workload.profile.draft.most_depth or each)]
    ):
        for rows, draft_rows in itertools.product(
            batches(Role.TARGET, depth + 1), batches(Role.DRAFT, 1)
        ):
            if draft_rows == rows or (draft_rows > rows and mode != "colocated"):
                yield dataclasses.replace(
                    workload,
                    mode=mode,
                    draft_workers=drafts,
                    target_workers=targets,
                    depth=depth,
                    max_draft_batch=draft_rows,
                    max_target_batch=rows,
                )


def _estimate(scenario: Scenario) -> float:
    """Tokens a nanosecond, with no transfers or prefill. 0 if a request does not fit."""
    try:
        pages = scenario.device_pages(scenario.roles[-1])
    except ConfigError:
        return 0
    depth = scenario.depth
    targets = scenario.target_workers
    profile = scenario.profile
    assert isinstance(depth, int)
    context = scenario.prompt_tokens + scenario.max_tokens // 2
    held = context if scenario.mode == "pooled" else scenario.prompt_tokens + scenario.max_tokens
    active = min(max(pages * PAGE_TOKENS // held, 1) * targets, scenario.requests)
    pools = Pools(
        draft_workers=scenario.draft_workers,
        target_workers=targets,
        draft_rows=scenario.max_draft_batch,
        target_rows=scenario.max_target_batch,
        in_turns=scenario.mode != "pooled",
        job_ns={role: profile.of(role).job_ns for held in scenario.roles for role in held},
    )
    rounds_per_ns = pace_of(pools, active, context, depth).rounds_per_ns
    if scenario.engine_us_per_round:
        rounds_per_ns = min(rounds_per_ns, 1e-3 / scenario.engine_us_per_round)
    return rounds_per_ns * tokens_per_round(scenario.acceptance, depth)


def profile_on_cards(
    options: Mapping[str, Any], cards: Sequence[str], devices: int
) -> tuple[Profile, dict[str, Any]]:
    """Calculated from a model's `config.json` alone. Also gives the options that it added."""
    if len(set(cards)) > 1 or not (card := CARDS.get(cards[0])):
        raise ConfigError(f"--cards takes one kind of {', '.join(CARDS)}.")
    given = check_options({**options, "load_format": "dummy", "platform": card.platform})
    target = open_models(replace(Config(**given), draft_model=None))[Role.TARGET]
    if (span := span_of(target.weight_bytes, card.memory_bytes)) > devices:
        raise ConfigError(f"{given['model']} needs {span} such cards; raise --devices.")
    added: dict[str, Any] = {"draft_model": given.get("draft_model") or sibling_of(target)}
    if span > 1:  # The simulator's devices are all alike.
        _log.warning("The model spans %d cards, so only plain decoding is planned.", span)
        added = {"draft_model": None, "target_devices": span}
    config = replace(Config(**given), **added)
    profile = _calculated(config, card, span)
    return profile, {name: value for name, value in added.items() if value}


def _calculated(config: Config, card: Card, span: int = 1) -> Profile:
    models = {role: profile_of(config, role, m, card) for role, m in open_models(config).items()}
    return Profile(
        version=FILE_VERSION,
        device=card.name,
        memory_bytes=int(config.gpu_memory_utilization * card.memory_bytes) * span,
        target=models[Role.TARGET],
        draft=models.get(Role.DRAFT),
    )


def planned_options(config: Config, machine: Machine) -> dict[str, Any]:
    """For `mode=auto`: the winner but for its depth, which the scheduler chooses better."""
    smallest = min(machine.devices, key=lambda device: device.free_bytes, default=None)
    card = smallest.card if smallest and config.platform != "cpu" else CPU
    profile = _calculated(config, card)
    devices = len(machine.devices)
    if config.platform == "cpu":
        models = filter(None, [profile.target, profile.draft])
        each_bytes = sum(model.weight_bytes for model in models) + _CPU_WORKER_BYTES
        by_cores = len(usable_cores()) // config.worker_cores if config.worker_cores else 1
        devices = max(min(by_cores, machine.free_host_bytes // each_bytes), 1)
        profile = replace(profile, memory_bytes=machine.free_host_bytes // devices)
    if not (config.depth and config.draft_workers):
        profile = replace(profile, draft=None)
    requests = config.planned_requests or _REQUESTS_A_DEVICE * devices
    workload = Scenario(profile=profile, transfers="profiled", requests=requests)
    try:
        results = map(evaluate, shortlist(workload, devices))
    except ConfigError:  # Nothing fits, which the memory plan explains better.
        return {"mode": "plain", "target_workers": 1}
    options = max(results, key=lambda each: each["tokens_per_s"])["options"]
    options.pop("depth", None)
    for limit in options.keys() & {"max_draft_batch", "max_target_batch"}:
        options[limit] = max(options[limit], getattr(config, limit))  # More requests may come.
    return options
