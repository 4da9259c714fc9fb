"""Kinds of device: what the memory plan, the first cost table and the kernels need to know.

Rates are the makers' peaks, for dense bfloat16. Links are what PCIe gives in practice.
"""

import msgspec

MIB = 1 << 20
GIB = 1 << 30


class Card(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # JAX's `device_kind`.
    platform: str
    memory_bytes: int = 0  # All that a program can have, which is less than the box says.
    memory_bytes_per_ns: float
    flops_per_ns: float
    link_bytes_per_ns: float
    capability: tuple[int, int] = (0, 0)  # It and the rest are for GPUs.
    cores: int = 0
    shared_bytes: int = 0  # For one block of threads.

    @property
    def is_before_ampere(self) -> bool:
        return self.platform == "gpu" and self.capability < (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def large_batch_tokens(self) -> int:
        """From so many on, widening a matrix in memory takes less time than its product."""
        return round(2.5 * self.flops_per_ns / self.memory_bytes_per_ns)


class Device(msgspec.Struct, frozen=True):
    """One accelerator of a machine."""

    card: Card
    free_bytes: int


CPU = Card(
    name="CPU", platform="cpu", memory_bytes_per_ns=25, flops_per_ns=150, link_bytes_per_ns=4
)

CARDS = {
    "rtx4090": Card(
        name="NVIDIA GeForce RTX 4090",
        platform="gpu",
        memory_bytes=24_080 * MIB,
        memory_bytes_per_ns=1008,
        flops_per_ns=165_000,
        link_bytes_per_ns=26,
        capability=(8, 9),
        cores=128,
        shared_bytes=101_376,
    ),
    "rtx3090": Card(
        name="NVIDIA GeForce RTX 3090",
        platform="gpu",
        memory_bytes=24_120 * MIB,
        memory_bytes_per_ns=936,
        flops_per_ns=71_000,
        link_bytes_per_ns=26,
        capability=(8, 6),
        cores=82,
        shared_bytes=101_376,
    ),
    "rtx5090": Card(
        name="NVIDIA GeForce RTX 5090",
        platform="gpu",
        memory_bytes=32_100 * MIB,
        memory_bytes_per_ns=1792,
        flops_per_ns=209_500,
        link_bytes_per_ns=50,
        capability=(12, 0),
        cores=170,
        shared_bytes=101_376,
    ),
    "l4": Card(
        name="NVIDIA L4",
        platform="gpu",
        memory_bytes=22_560 * MIB,
        memory_bytes_per_ns=300,
        flops_per_ns=121_000,
        link_bytes_per_ns=26,
        capability=(8, 9),
        cores=58,
        shared_bytes=101_376,
    ),
    "a100": Card(
        name="NVIDIA A100-SXM4-80GB",
        platform="gpu",
        memory_bytes=81_000 * MIB,
        memory_bytes_per_ns=2039,
        flops_per_ns=312_000,
        link_bytes_per_ns=26,
        capability=(8, 0),
        cores=108,
        shared_bytes=166_912,
    ),
    "h100": Card(
        name="NVIDIA H100 80GB HBM3",
        platform="gpu",
        memory_bytes=81_000 * MIB,
        memory_bytes_per_ns=3352,
        flops_per_ns=989_000,
        link_bytes_per_ns=50,
        capability=(9, 0),
        cores=132,
        shared_bytes=232_448,
    ),
    "b200": Card(
        name="NVIDIA B200",
        platform="gpu",
        memory_bytes=182_600 * MIB,
        memory_bytes_per_ns=7700,
        flops_per_ns=2_250_000,
        link_bytes_per_ns=50,
        capability=(10, 0),
        cores=148,
        shared_bytes=232_448,
    ),
    "v5e": Card(
        name="TPU v5 lite",
        platform="tpu",
        memory_bytes=16_128 * MIB,
        memory_bytes_per_ns=819,
        flops_per_ns=197_000,
        link_bytes_per_ns=16,
    ),
}


def nearest_card(name: str, platform: str, capability: tuple[int, int]) -> Card:
    """The entry to take the rates from, for a device that may not be listed."""
    cards = [card for card in CARDS.values() if card.platform == platform]
    return max(cards, key=lambda card: (card.name == name, card.capability == capability))
