"""The flags that describe a simulated or emulated run, and those that save its trace."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from absl import flags

from launch import common
from nebulajax.config import Config, check_options, read_config
from nebulajax.errors import ConfigError
from nebulajax.planning.profiles import read_profile
from nebulajax.sim.figures import Trace
from nebulajax.sim.scenario import Scenario

_FIELDS = {field.name for field in dataclasses.fields(Scenario)}
ENGINE_FLAGS = {"config", *_FIELDS} - {"seed"}  # The workload has that.


def define_workload_flags(requests: int | None) -> Callable[[], dict[str, Any]]:
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    holders: list[flags.FlagHolder[Any]] = [
        flags.DEFINE_integer("requests", requests, "how many requests", 1, 100_000, **here),
        flags.DEFINE_integer("prompt_tokens", 20, "the length of a made-up prompt", 1, **here),
        flags.DEFINE_integer("max_tokens", 128, "new tokens for each request", 1, **here),
        flags.DEFINE_float("acceptance", 0.7, "a timed device's chance to agree", 0, 1, **here),
        flags.DEFINE_bool("prefilled", True, "on timed devices, skip the prefill", **here),
        flags.DEFINE_integer("seed", 0, "for the random draws", 0, 2**31 - 1, **here),
    ]
    return lambda: {holder.name: holder.value for holder in holders if holder.value is not None}


def define_cluster_flags() -> Callable[[], dict[str, Any]]:
    here: dict[str, Any] = {"module_name": sys.argv[0]}
    holders: list[flags.FlagHolder[Any]] = [
        flags.DEFINE_integer("hosts", 1, "how many the devices are spread over", 1, 256, **here),
        flags.DEFINE_float("network_gbit_per_s", 25, "each host's link", 1e-3, 1e6, **here),
        flags.DEFINE_float("network_latency_ms", 0.1, "one way", 0, 1e4, **here),
        flags.DEFINE_float("engine_us_per_round", 0, "the engine's own time", 0, 1e6, **here),
    ]
    return lambda: {holder.name: holder.value for holder in holders}


def define_trace_flags() -> Callable[[], Callable[[Trace, tuple[int, int]], None]]:
    """The result checks the paths, and returns a function that writes to them."""
    trace_flag = flags.DEFINE_string("trace", None, "a file for Perfetto", module_name=sys.argv[0])
    picture_flag = flags.DEFINE_string("timeline", None, "a PNG to draw", module_name=sys.argv[0])

    def check() -> Callable[[Trace, tuple[int, int]], None]:
        perfetto, picture = map(common.output_path, (trace_flag.value, picture_flag.value))

        def save(trace: Trace, window_ns: tuple[int, int]) -> None:
            if perfetto or picture:
                from nebulajax.tools.bench import timeline  # Matplotlib is slow to load.
            if perfetto:
                timeline.write_perfetto(trace, perfetto)
            if picture:
                timeline.draw_timeline(trace, picture, *window_ns)

        return save

    return check


def make_scenario(engine_options: Mapping[str, Any], **workload: Any) -> Scenario:
    """With no config or profile, the deployment and the devices are the paper's."""
    given = dict(engine_options)
    options = read_config(given.pop("config")) if "config" in given else {}
    if options and "profile" not in options | given:
        raise ConfigError(
            "This config has no profile; make one with `nebulajax profile`, and pass it."
        )
    if options:  # What it leaves out is the engine's default, not the paper's.
        defaults = msgspec.structs.asdict(Config(model="any"))
        options = {name: value for name, value in defaults.items() if value is not None} | options
    options |= check_options(given)
    profile = read_profile(options.pop("profile", "paper"))
    known = {name: value for name, value in options.items() if name in _FIELDS}
    return Scenario(profile=profile, **known, **workload)
