"""The least time that work takes on a card: reading all that it needs, or its arithmetic."""

from nebulajax.hardware.cards import Card

_KNEE = 6  # How sharply real work turns from being bound by one to being bound by the other.


def least_ns(card: Card, nbytes: float, flops: float) -> float:
    return max(nbytes / card.memory_bytes_per_ns, flops / card.flops_per_ns)


def likely_ns(card: Card, nbytes: float, flops: float) -> float:
    """The same with its corner rounded, for the scheduler to start from."""
    return (least_ns(card, nbytes, 0) ** _KNEE + least_ns(card, 0, flops) ** _KNEE) ** (1 / _KNEE)
