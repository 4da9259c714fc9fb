"""Rotary position frequencies: plain, linear, Llama 3's, LongRoPE and YaRN (arXiv 2309.00071)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from nebulajax.errors import ConfigError

_WITHOUT_EFFECT = ("type", "mrope_interleaved", "max_position_embeddings")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """A scaling slows the frequencies by `factor`. Llama 3 and YaRN spare the high ones.

    The blend runs between the frequencies that make `slow_turns` and `fast_turns` whole turns
    within the `original_positions` that the model was trained on.
    """

    theta: float
    scaling: str = "linear"
    factor: float = 1.0
    original_positions: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = True
    amplitude: float = 1.0
    divisors: tuple[float, ...] = ()  # Of each frequency. A GGUF file has Llama 3's scaling so.
    long_divisors: tuple[float, ...] = ()  # Those for a context beyond the original positions.
    rotated_share: float = 1.0  # Of a head, from its start.
    moving_share: float = 1.0  # Of the frequencies. The lower ones are zero.
    query_growth: float = 0.0  # Queries grow with the logarithm of the original contexts passed.
    # A position may have several axes. In a Qwen it has a time, a row and a column, which take the
    # pairs in turn until each has its section. Text has the same number in all three.
    sections: tuple[int, ...] = ()
    is_axial: bool = False  # In a tower, each of two axes has half of the pairs.

    @property
    def stretched_positions(self) -> int:
        """Qwen3's users add YaRN to a config and leave `max_position_embeddings` as it was."""
        return int(self.original_positions * self.factor) if self.scaling == "yarn" else 0

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians per position for each pair of dimensions that is rotated."""
        if self.is_axial:
            return 2 * dataclasses.replace(self, is_axial=False).frequencies(head_dim // 2)
        scaled = []
        head_dim = int(head_dim * self.rotated_share)
        for pair in range(head_dim // 2):
            is_moving = pair < self.moving_share * head_dim // 2
            frequency = self.theta ** (-2 * pair / head_dim) * is_moving
            frequency /= self.divisors[pair] if self.divisors else 1
            slowed = min(max(self._slowed_share(pair, frequency, head_dim), 0.0), 1.0)
            scaled.append(frequency * (1 - slowed + slowed / self.factor))
        return scaled

    def axes(self, head_dim: int) -> list[int]:
        """The axis of a position that each rotated pair follows."""
        pairs = range(len(self.frequencies(head_dim)))
        if self.is_axial:
            return [2 * pair // len(pairs) for pair in pairs]
        return [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in pairs]

    def _slowed_share(self, pair: int, frequency: float, head_dim: int) -> float:
        if self.scaling == "linear":
            return 1.0
        turns_per_radian = self.original_positions / math.tau
        if self.scaling == "llama3":
            turns = frequency * turns_per_radian
            return (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        first, last = (
            head_dim / 2 * math.log(turns_per_radian / turns, self.theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.round_blend:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, head_dim - 1)
        return (pair - first) / max(last - first, 1e-3)


def read_rope(given: Mapping[str, Any], positions: int) -> Rope:
    """From `rope_parameters`, into which transformers gathers the older names."""
    settings = {name: value for name, value in given.items() if value is not None}
    if not (read := _SCALINGS.get(scaling := settings.pop("rope_type"))):
        raise ConfigError(f"RoPE scaling {scaling!r} is not implemented")
    share = "moving_share" if scaling == "proportional" else "rotated_share"
    rope = Rope(
        theta=float(settings.pop("rope_theta")),
        original_positions=settings.pop("original_max_position_embeddings", positions),
        query_growth=settings.pop("llama_4_scaling_beta", 0.0),
        sections=tuple(settings.pop("mrope_section", ())),
        **{share: settings.pop("partial_rotary_factor", 1.0)},
    )
    stretch = settings.pop("factor", None if scaling in ("yarn", "longrope") else 1)
    stretch = float(stretch or positions / rope.original_positions)
    rope = dataclasses.replace(rope, **read(settings, stretch, rope.original_positions))
    if unread := sorted(settings.keys() - _WITHOUT_EFFECT):
        raise ConfigError(f"the setting {unread[0]} of RoPE scaling {scaling!r} is not implemented")
    return rope


def _llama3(settings: dict[str, Any], factor: float, original: int) -> dict[str, Any]:
    slow = settings.pop("low_freq_factor", 1)
    fast = settings.pop("high_freq_factor", 4)
    return {"scaling": "llama3", "factor": factor, "slow_turns": slow, "fast_turns": fast}


def _yarn(settings: dict[str, Any], factor: float, original: int) -> dict[str, Any]:
    weights = settings.pop("mscale", 0), settings.pop("mscale_all_dim", 0)
    above, below = (
        1 + 0.1 * e * math.log(max(factor, 1)) for e in (weights if all(weights) else (1, 0))
    )
    above *= settings.pop("attn_factor", 1)  # As in vLLM. Transformers overlooks it.
    return {
        "scaling": "yarn",
        "factor": factor,
        "slow_turns": settings.pop("beta_slow", 1),
        "fast_turns": settings.pop("beta_fast", 32),
        "round_blend": settings.pop("truncate", True),
        "amplitude": settings.pop("attention_factor", above / below),
    }


def _longrope(settings: dict[str, Any], factor: float, original: int) -> dict[str, Any]:
    usual = math.sqrt(1 + math.log(max(factor, 1), original))
    return {
        "divisors": tuple(settings.pop("short_factor")),
        "long_divisors": tuple(settings.pop("long_factor")),
        "amplitude": settings.pop("attention_factor", usual),
    }


# Each takes its own settings out, and gives fields of `Rope`.
_SCALINGS: dict[str, Any] = {
    **dict.fromkeys(("default", "dynamic"), lambda *_: {}),  # Alike within the model's positions.
    **dict.fromkeys(("linear", "proportional"), lambda _, factor, __: {"factor": factor}),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
