"""Rotary position frequencies: plain, linear, Llama 3's scaling, and YaRN (arXiv 2309.00071)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from nebulajax.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """A scaling slows the frequencies by `factor`. Llama 3 and YaRN spare the high ones.

    The blend runs between the frequencies that make `slow_turns` and `fast_turns` whole turns
    within the `original_positions` that the model was trained on.
    """

    theta: float
    scaling: str = "default"
    factor: float = 1.0
    original_positions: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = True
    amplitude: float = 1.0

    @property
    def stretched_positions(self) -> int:
        """Qwen3's users add YaRN to a config and leave `max_position_embeddings` as it was."""
        return int(self.original_positions * self.factor) if self.scaling == "yarn" else 0

    def frequencies(self, head_dim: int) -> list[float]:
        """Radians per position for each pair of dimensions."""
        scaled = []
        for pair in range(head_dim // 2):
            frequency = self.theta ** (-2 * pair / head_dim)
            slowed = min(max(self._slowed_share(pair, frequency, head_dim), 0.0), 1.0)
            scaled.append(frequency * (1 - slowed + slowed / self.factor))
        return scaled

    def _slowed_share(self, pair: int, frequency: float, head_dim: int) -> float:
        if self.scaling in ("default", "linear"):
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
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return (pair - first) / max(last - first, 1e-3)


def read_rope(settings: Mapping[str, Any]) -> Rope:
    """From `rope_parameters`, into which transformers gathers the older names."""
    settings = {name: value for name, value in settings.items() if value is not None}
    scaling, theta = settings["rope_type"], float(settings["rope_theta"])
    if settings.get("partial_rotary_factor", 1) != 1 or settings.get("mscale_all_dim"):
        raise ConfigError("partial_rotary_factor and mscale_all_dim are not implemented")
    if scaling in ("default", "dynamic"):  # They differ only beyond the model's positions.
        return Rope(theta=theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise ConfigError(f"RoPE scaling {scaling!r} is not implemented")
    is_yarn, factor = scaling == "yarn", float(settings["factor"])
    amplitude = settings.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Rope(
        theta=theta,
        scaling=scaling,
        factor=factor,
        original_positions=settings.get("original_max_position_embeddings", 0),
        slow_turns=settings.get("beta_slow" if is_yarn else "low_freq_factor", 1),
        fast_turns=settings.get("beta_fast", 32)
        if is_yarn
        else settings.get("high_freq_factor", 4),
        round_blend=settings.get("truncate", True),
        amplitude=amplitude if is_yarn else 1,
    )
