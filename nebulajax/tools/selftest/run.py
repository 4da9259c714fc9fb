"""Tries a config on this machine's devices, from the kernels up. One failure stops nothing."""

import datetime
import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from nebulajax.config import Config
from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import NebulaError
from nebulajax.hardware.discovery import Machine
from nebulajax.params import SamplingParams
from nebulajax.planning.plan import WorkerPlan, make_plan
from nebulajax.sim.figures import summarize, window_of
from nebulajax.text.progress import progress
from nebulajax.tools.bench.load import EngineSubject, run_load
from nebulajax.tools.bench.profiling import measure_in_worker
from nebulajax.tools.bench.prompts import synthetic_prompts

FILE_VERSION = 1

Facts = dict[str, Any]


def run_selftest(config: Config, machine: Machine, requests: int) -> Iterator[Facts]:
    """Yields the report so far, after each part."""
    plan = make_plan(config, machine)
    kinds = {
        (setup.role, setup.card.name): (worker, index)
        for worker in plan.workers
        for index, setup in enumerate(worker.start.setups)
    }
    parts: dict[str, Callable[[], Facts]] = {
        f"{role} {part} on {name}": functools.partial(_in_worker, *kinds[role, name], part)
        for part in ("attention", "jobs")
        for role, name in kinds
    }
    parts["exactness"] = functools.partial(_exactness, config)
    parts["end to end"] = functools.partial(_end_to_end, config, requests)
    report: Facts = {
        "version": FILE_VERSION,
        "ok": False,
        "date": str(datetime.date.today()),
        "jax": importlib.metadata.version("jax"),
        "devices": msgspec.to_builtins(machine.devices),
        "config": msgspec.to_builtins(config),
        "parts": {},
    }
    for name, part in progress("Testing", parts.items()):
        try:
            report["parts"][name] = part()
        except NebulaError as error:
            report["parts"][name] = {"ok": False, "error": str(error)}
        report["ok"] = len(report["parts"]) == len(parts) and _is_ok(report["parts"])
        yield report


def _is_ok(facts: Facts) -> bool:
    nested = [each for each in facts.values() if isinstance(each, dict)]
    return facts.get("ok", True) and all(map(_is_ok, nested))


def _in_worker(worker: WorkerPlan, model: int, part: str) -> Facts:
    return json.loads(measure_in_worker("selftest.on_device", worker, model, part).splitlines()[-1])


def _exactness(config: Config) -> Facts:
    """The config's own workers, kernels and transfers, against plain XLA on the CPU.

    The models are tiny and in float32, since in bfloat16 rounding alone would change tokens.
    """
    small: Facts = {"model": "random:tiny", "dtype": "float32", "max_model_len": 512}
    small |= {"kv_tokens": 4096, "host_kv_tokens": 8192, "max_target_batch": 4}
    small["target_devices"] = min(config.target_devices, 2)  # The tiny model has two KV heads.
    own = msgspec.structs.asdict(config) | small | {"max_draft_batch": 4, "profile": None}
    own |= {"draft_model": config.draft_model and "random:tiny-draft"}
    own |= {"policy": "paper", "depth": min(config.max_depth, 4)}  # It restores in every round.
    prompts = [synthetic_prompts(1, length, length)[0] for length in (1, 16, 17, 90, 200, 400)]
    params = [
        SamplingParams(max_tokens=32, ignore_eos=True, seed=n, temperature=n % 2, top_k=20)
        for n in range(len(prompts))
    ]
    outputs = []
    for options in (own, small | {"platform": "cpu", "kernels": "xla", "target_devices": 1}):
        with InternalLLM(**options) as llm:
            results = llm.generate(prompts, params, use_tqdm=False)
            outputs.append([result.outputs[0].token_ids for result in results])
    same = sum(ours == theirs for ours, theirs in zip(*outputs, strict=True))
    return {"ok": same == len(prompts), "requests": len(prompts), "same_tokens": same}


def _end_to_end(config: Config, requests: int) -> Facts:
    """The paper's workload: prompts of 20 tokens, all at once, with 128 new tokens each."""
    params = SamplingParams(max_tokens=128, temperature=0, ignore_eos=True)
    with InternalLLM(**msgspec.structs.asdict(config)) as llm:
        subject = EngineSubject(llm)
        trace = run_load(subject, synthetic_prompts(requests, 20, seed=0), params)
        stats = llm.stats()
    figures = summarize(trace, *window_of(trace, "whole", requests), subject.workers)
    return figures | {
        "ok": stats["compiles_after_warmup"] == 0,
        "requests": requests,
        "acceptance": stats["accepted_tokens"] / max(stats["proposed_tokens"], 1),
    }
