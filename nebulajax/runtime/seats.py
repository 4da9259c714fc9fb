"""Which device each worker runs on."""

import dataclasses
from collections.abc import Mapping

from nebulajax import deployment
from nebulajax.cards import CPU, Card
from nebulajax.config import Config
from nebulajax.errors import ConfigError
from nebulajax.protocol import Role
from nebulajax.runtime.devices import Machine
from nebulajax.tuning import tuning_for

_EXTRAS = {"gpu": "cuda12 or cuda13", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Seat:
    """One worker."""

    rows: Mapping[Role, int]  # The largest batch of each model that it holds.
    card: Card
    device: int | None  # Among the machine's accelerators. None is the CPU.


def seat_workers(config: Config, machine: Machine) -> list[Seat]:
    roles = deployment.worker_roles(config.mode, config.draft_workers, config.target_workers)
    devices = _devices(config, machine, len(roles))
    assert config.max_draft_batch and config.max_target_batch
    seats = []
    for held, device in zip(roles, devices, strict=True):
        batches = [config.max_draft_batch, config.max_target_batch]
        if device is None and config.platform != "cpu":  # The limits were meant for accelerators.
            batches = list(map(min, batches, tuning_for("cpu").defaults.values()))
        rows = deployment.batch_rows(config.mode, *batches)
        card = CPU if device is None else machine.devices[device].card
        if card.platform == "gpu" and card.capability < (8, 0) and config.kernels != "xla":
            raise ConfigError(
                f"The {card.name} is older than Ampere, which the attention kernel and bfloat16 "
                "need; set kernels=xla and dtype=float32, or use config=cpu."
            )
        seats.append(Seat(rows={role: rows[role] for role in held}, card=card, device=device))
    return seats


def devices_needed(config: Config) -> int:
    if config.platform == "cpu":
        return 0
    if config.worker_devices:
        return max([-1, *(each for each in config.worker_devices if each != "cpu")]) + 1
    return len(deployment.worker_roles(config.mode, config.draft_workers, config.target_workers))


def _devices(config: Config, machine: Machine, workers: int) -> list[int | None]:
    if config.platform == "cpu":
        return [None] * workers
    needed, found = devices_needed(config), len(machine.devices)
    if machine.platform != config.platform or found < needed:
        remedy = f"Check the driver and the {_EXTRAS[config.platform]} extra, or use config=cpu."
        if machine.platform != config.platform:
            found = 0
        elif config.worker_devices:
            remedy = "In worker_devices, count them from 0."
        else:
            remedy = f"Lower draft_workers and target_workers to {found} in all, or use "
            remedy += "mode=colocated."
        raise ConfigError(
            f"The workers need {needed} {config.platform.upper()} devices, but JAX sees {found}. "
            + remedy
        )
    if not config.worker_devices:
        # The largest cards that are idle, and the largest of those for the targets, who come last.
        sizes = [round(device.free_bytes / 2**32) for device in machine.devices]
        largest = sorted(range(found), key=lambda index: -sizes[index])[:workers]
        return [*sorted(largest, key=sizes.__getitem__)]
    if len(config.worker_devices) != workers:
        raise ConfigError(
            f"worker_devices names {len(config.worker_devices)} devices, but there are {workers} "
            "workers; give one for each, the draft workers' first."
        )
    chips = [each for each in config.worker_devices if each != "cpu"]
    if config.platform == "tpu" and len(set(chips)) < len(chips):
        raise ConfigError("A TPU chip belongs to one process; use mode=colocated to share one.")
    return [None if each == "cpu" else each for each in config.worker_devices]
