"""Which device each worker runs on."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CPU, Card
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.processes import TPU_BOUNDS
from nebulajax.hardware.tuning import tuning_for
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning import modes
from nebulajax.protocol.messages import Role

_EXTRAS = {"gpu": "cuda12 or cuda13", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Placement:
    """Where one worker runs."""

    rows: Mapping[Role, int]  # The largest batch of each model that it holds.
    card: Card
    devices: tuple[int, ...]  # Among the machine's accelerators. With none, it has the CPU.
    shards: int

    def longest_row(self, role: Role) -> int:
        """The most tokens that a job's page table can have room for."""
        return tuning_for(self.card.platform).page_table_entries // self.rows[role] * PAGE_TOKENS


def shards_of(config: Config, roles: Sequence[Role]) -> int:
    return config.target_devices if Role.TARGET in roles else 1


def place(
    config: Config, machine: Machine, roles: Sequence[Role], devices: Iterable[int] = ()
) -> Placement:
    devices = tuple(sorted(devices))
    assert config.max_draft_batch and config.max_target_batch
    batches = [config.max_draft_batch, config.max_target_batch]
    if not devices and config.platform != "cpu":  # The limits were meant for accelerators.
        batches = list(map(min, batches, tuning_for("cpu").defaults.values()))
    rows = modes.batch_rows(config.mode, *batches)
    cards = [machine.devices[device].card for device in devices] or [CPU]
    card = min(cards, key=lambda each: each.memory_bytes)
    if other := next((each for each in cards if each.name != card.name), None):
        raise ConfigError(
            f"A target worker would span a {card.name} and a {other.name}; choose devices of one "
            "kind with worker_devices."
        )
    if card.is_before_ampere and config.kernels != "xla":
        raise ConfigError(
            f"The {card.name} is older than Ampere, which the attention kernel and bfloat16 "
            "need; set kernels=xla and dtype=float32, or use config=cpu."
        )
    if card.platform == "tpu" and len(cards) not in TPU_BOUNDS:
        raise ConfigError("A worker can span 1, 2, 4 or 8 TPU chips; change target_devices.")
    own = {role: rows[role] for role in roles}
    return Placement(rows=own, card=card, devices=devices, shards=shards_of(config, roles))


def devices_needed(config: Config) -> int:
    if config.platform == "cpu":
        return 0
    spans = [shards_of(config, roles) for roles in modes.roles_of(config)]
    if config.worker_devices:
        pairs = zip(config.worker_devices, spans, strict=False)
        return max([first + span for first, span in pairs if first != "cpu"], default=0)
    return sum(spans)


def place_workers(config: Config, machine: Machine) -> list[Placement]:
    roles = modes.roles_of(config)
    if config.platform == "cpu":
        return [place(config, machine, held) for held in roles]
    _require_devices(config, machine)
    if config.worker_devices:
        return _as_chosen(config, machine, roles, config.worker_devices)
    # The largest cards that are idle, and the largest of those for the targets, who come last.
    sizes = [round(device.free_bytes / 2**32) for device in machine.devices]
    largest = sorted(range(len(sizes)), key=lambda index: -sizes[index])[: devices_needed(config)]
    free = sorted(largest, key=sizes.__getitem__)
    placements = []
    for held in reversed(roles):
        # A target's TPU chips must be neighbours, so their runs start from the first chip.
        end = 0 if config.platform == "tpu" and config.target_devices > 1 else -1
        span = shards_of(config, held)
        placements.append(place(config, machine, held, [free.pop(end) for _ in range(span)]))
    return placements[::-1]


def place_another(
    config: Config, machine: Machine, role: Role, taken: Collection[int]
) -> Placement:
    """On devices that no worker has."""
    if config.platform == "cpu":
        return place(config, machine, [role])
    span = shards_of(config, [role])
    devices = machine.devices
    free = sorted(set(range(len(devices))) - set(taken), key=lambda n: -devices[n].free_bytes)
    if config.platform == "tpu":  # Its chips must be neighbours.
        runs = [range(first, first + span) for first in range(0, len(devices), span)]
        free = [chip for run in runs if set(run) <= set(free) for chip in run]
    if len(free) < span:
        raise ConfigError(
            f"A {role} worker needs {span} devices to itself, and {len(free)} are free; remove a "
            "worker first."
        )
    return place(config, machine, [role], free[:span])


def _require_devices(config: Config, machine: Machine) -> None:
    needed = devices_needed(config)
    found = len(machine.devices)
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
    config: Config, machine: Machine, roles: list[tuple[Role, ...]], firsts: Sequence[int | str]
) -> list[Placement]:
    if len(firsts) != len(roles):
        raise ConfigError(
            f"worker_devices names {len(firsts)} devices, but there are {len(roles)} "
            "workers; give one for each, the draft workers' first."
        )
    spans = [
        () if isinstance(at, str) else range(at, at + shards_of(config, held))
        for held, at in zip(roles, firsts, strict=True)
    ]
    if sum(map(len, set(spans))) > len(set().union(*spans)):
        raise ConfigError(
            f"Each target takes {config.target_devices} devices from the one that worker_devices "
            "names, and they overlap another worker's; space them out."
        )
    chips = list(filter(None, spans))
    if config.platform == "tpu" and len(set(chips)) < len(chips):
        raise ConfigError("A TPU chip belongs to one process; use mode=colocated to share one.")
    return [place(config, machine, *each) for each in zip(roles, spans, strict=True)]
