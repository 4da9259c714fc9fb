"""Times two things by turns, so that a machine's changing speed affects both alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Facts = dict[str, Any]


def seconds_for(run: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    run()
    return time.perf_counter() - began_s


def by_turns(runs: Mapping[str, Callable[[], object]], repeats: int) -> Facts:
    """The median seconds of each, after one run to warm up, and the second's over the first's."""
    _, *turns = [list(map(seconds_for, runs.values())) for _ in range(repeats + 1)]
    ratios = [second / first for first, second in turns]
    medians = {
        f"{name}_s": statistics.median(turn[place] for turn in turns)
        for place, name in enumerate(runs)
    }
    return medians | {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}
