"""Which device each worker runs on."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nebulajax import deployment
from nebulajax.cards import CPU, Card
from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.protocol import Role
from nebulajax.runtime.devices import TPU_BOUNDS, Machine
from nebulajax.tuning import tuning_for

_EXTRAS = {"gpu": "cuda12 or cuda13", "tpu": "tpu"}


class Place(NamedTuple):
    """Where one worker is to run."""

    roles: tuple[Role, ...]
    devices: tuple[int, ...] = ()  # Among the machine's accelerators. With none, it has the CPU.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Seat:
    """One worker."""

    rows: Mapping[Role, int]  # The largest batch of each model that it holds.
    card: Card
    devices: tuple[int, ...]
    shards: int


def shards_of(config: Config, roles: Sequence[Role]) -> int:
    return config.target_devices if Role.TARGET in roles else 1


def seat_at(config: Config, machine: Machine, place: Place) -> Seat:
    assert config.max_draft_batch and config.max_target_batch
    batches = [config.max_draft_batch, config.max_target_batch]
    if not place.devices and config.platform != "cpu":  # The limits were meant for accelerators.
        batches = list(map(min, batches, tuning_for("cpu").defaults.values()))
    rows = deployment.batch_rows(config.mode, *batches)
    cards = [machine.devices[device].card for device in place.devices] or [CPU]
    card = min(cards, key=lambda each: each.memory_bytes)
    if other := next((each for each in cards if each.name != card.name), None):
        raise ConfigError(
            f"A target worker would span a {card.name} and a {other.name}; choose devices of one "
            "kind with worker_devices."
        )
    if card.platform == "gpu" and card.capability < (8, 0) and config.kernels != "xla":
        raise ConfigError(
            f"The {card.name} is older than Ampere, which the attention kernel and bfloat16 "
            "need; set kernels=xla and dtype=float32, or use config=cpu."
        )
    if card.platform == "tpu" and len(cards) not in TPU_BOUNDS:
        raise ConfigError("A worker can span 1, 2, 4 or 8 TPU chips; change target_devices.")
    own = {role: rows[role] for role in place.roles}
    return Seat(rows=own, card=card, devices=place.devices, shards=shards_of(config, place.roles))


def devices_needed(config: Config) -> int:
    if config.platform == "cpu":
        return 0
    spans = [shards_of(config, roles) for roles in _roles(config)]
    if config.worker_devices:
        pairs = zip(config.worker_devices, spans, strict=False)
        return max([first + span for first, span in pairs if first != "cpu"], default=0)
    return sum(spans)


def place_workers(config: Config, machine: Machine) -> list[Place]:
    roles = _roles(config)
    if config.platform == "cpu":
        return list(map(Place, roles))
    _require_devices(config, machine)
    if config.worker_devices:
        return _as_chosen(config, roles, config.worker_devices)
    # The largest cards that are idle, and the largest of those for the targets, who come last.
    sizes = [round(device.free_bytes / 2**32) for device in machine.devices]
    largest = sorted(range(len(sizes)), key=lambda index: -sizes[index])[: devices_needed(config)]
    free = sorted(largest, key=sizes.__getitem__)
    places = []
    for held in reversed(roles):
        # A target's TPU chips must be neighbours, so their runs start from the first chip.
        end = 0 if config.platform == "tpu" and config.target_devices > 1 else -1
        span = shards_of(config, held)
        places.append(Place(held, tuple(sorted(free.pop(end) for _ in range(span)))))
    return places[::-1]


def place_another(config: Config, machine: Machine, role: Role, taken: Collection[int]) -> Place:
    """On devices that no worker has."""
    if config.platform == "cpu":
        return Place((role,))
    span, devices = shards_of(config, [role]), machine.devices
    free = sorted(set(range(len(devices))) - set(taken), key=lambda n: -devices[n].free_bytes)
    if config.platform == "tpu":  # Its chips must be neighbours.
        runs = [range(first, first + span) for first in range(0, len(devices), span)]
        free = [chip for run in runs if set(run) <= set(free) for chip in run]
    if len(free) < span:
        raise ConfigError(
            f"A {role} worker needs {span} devices to itself, and {len(free)} are free; remove a "
            "worker first."
        )
    return Place((role,), tuple(sorted(free[:span])))


def _roles(config: Config) -> list[tuple[Role, ...]]:
    return deployment.worker_roles(config.mode, config.draft_workers, config.target_workers)


def _require_devices(config: Config, machine: Machine) -> None:
    needed, found = devices_needed(config), len(machine.devices)
    if machine.platform == config.platform and found >= needed:
        return
    remedy = f"Check the driver and the {_EXTRAS[config.platform]} extra, or use config=cpu."
    if machine.platform != config.platform:
        found = 0
    elif config.worker_devices:
        remedy = "In worker_devices, count them from 0."
    elif config.target_devices > 1:
        remedy = "Lower draft_workers, target_workers or target_devices."
    else:
        remedy = f"Lower draft_workers and target_workers to {found} in all, or use mode=colocated."
    raise ConfigError(
        f"The workers need {needed} {config.platform.upper()} devices, but JAX sees {found}. "
        + remedy
    )


def _as_chosen(
    config: Config, roles: list[tuple[Role, ...]], firsts: Sequence[int | str]
) -> list[Place]:
    if len(firsts) != len(roles):
        raise ConfigError(
            f"worker_devices names {len(firsts)} devices, but there are {len(roles)} "
            "workers; give one for each, the draft workers' first."
        )
    places = [
        Place(held, () if isinstance(at, str) else tuple(range(at, at + shards_of(config, held))))
        for held, at in zip(roles, firsts, strict=True)
    ]
    spans = {place.devices for place in places}
    if sum(map(len, spans)) > len(set().union(*spans)):
        raise ConfigError(
            f"Each target takes {config.target_devices} devices from the one that worker_devices "
            "names, and they overlap another worker's; space them out."
        )
    chips = [place.devices for place in places if place.devices]
    if config.platform == "tpu" and len(set(chips)) < len(chips):
        raise ConfigError("A TPU chip belongs to one process; use mode=colocated to share one.")
    return places
