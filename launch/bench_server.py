"""Compares many HTTP streams with the library, on one engine with emulated devices.

nebulajax bench-server --requests=512
nebulajax bench-server --config=h100 --profile=h100 --requests=32 --noprefilled
"""

import json
import logging
import socket
import statistics
import subprocess
import threading
import time

from absl import flags

from launch import common, scenario_flags
from nebulajax import SamplingParams
from nebulajax.hardware.processes import python_command
from nebulajax.protocol.messages import Job
from nebulajax.sched.interface import JobRecord
from nebulajax.server.running import Server, bind
from nebulajax.sim.figures import idle_share
from nebulajax.text.progress import progress
from nebulajax.tools.bench.emulation import EmulatedLLM
from nebulajax.tools.bench.prompts import synthetic_prompts
from nebulajax.tools.bench.streams import STALLED_SAMPLES

_ENGINE_OPTIONS = common.define_engine_flags(scenario_flags.ENGINE_FLAGS)
_WORKLOAD = scenario_flags.define_workload_flags(requests=512)
_REPEATS = flags.DEFINE_integer("repeats", 3, "runs of each, which take turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _device_figures(jobs: list[JobRecord], workers: int) -> dict[str, float]:
    """From the start of the first job to the end of the last."""
    start_ns = min(job.stamps.started_ns for job in jobs)
    end_ns = max(job.stamps.finished_ns for job in jobs)
    rounds = sum(job.rows for job in jobs if job.workload.job is Job.VERIFY)
    return {
        "idle_share": idle_share(jobs, start_ns, end_ns, workers),
        "rounds_per_s": 1e9 * rounds / (end_ns - start_ns),
    }


def main() -> None:
    scenario = scenario_flags.make_scenario(_ENGINE_OPTIONS(), transfers="profiled", **_WORKLOAD())
    sizes = (scenario.requests, scenario.prompt_tokens, scenario.max_tokens)
    params = SamplingParams(max_tokens=scenario.max_tokens, temperature=0, ignore_eos=True)
    logging.getLogger("nebulajax").setLevel(logging.WARNING)
    rates: dict[str, list[float]] = {"library": [], "server": []}
    if scenario.requests > STALLED_SAMPLES:  # It takes the place of so many.
        rates["with a stalled client"] = []
    devices: dict[str, list[dict[str, float]]] = {name: [] for name in rates}
    with bind("127.0.0.1", 0) as listener, EmulatedLLM(scenario) as llm:
        # So that the kernel cannot take in all that the stalled client leaves unread.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        server = Server(llm, ["emulated"])
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        for seed in progress("Benchmarking", range(0, 3 * _REPEATS.value, 3)):
            began = time.perf_counter()
            llm.engine.jobs = []
            llm.generate(synthetic_prompts(*sizes[:2], seed), params, use_tqdm=False)
            seconds = time.perf_counter() - began
            rates["library"].append(scenario.requests * scenario.max_tokens / seconds)
            devices["library"].append(_device_figures(llm.engine.jobs, len(scenario.roles)))
            for stalled, name in enumerate(list(rates)[1:]):
                llm.engine.jobs = []
                arguments = (listener.getsockname()[1], *sizes, seed + 1 + stalled, stalled)
                command = python_command("nebulajax.tools.bench.streams", *arguments)
                rates[name].append(json.loads(subprocess.check_output(command))["tokens_per_s"])
                devices[name].append(_device_figures(llm.engine.jobs, len(scenario.roles)))
        server.should_exit = True
        thread.join()
    results = {
        name: {
            "tokens_per_s": statistics.median(own),
            "over_library": statistics.median(
                rate / base for rate, base in zip(own, rates["library"], strict=True)
            ),
            **{
                key: statistics.median(run[key] for run in devices[name])
                for key in devices[name][0]
            },
        }
        for name, own in rates.items()
    }
    if _JSON.value:
        return common.print_json({"kind": "emulated", "results": results, "runs": rates})
    print(f"Emulated, {scenario.requests} streams. The median of {_REPEATS.value} runs:")
    return common.print_table(results)


if __name__ == "__main__":
    common.run(main)
