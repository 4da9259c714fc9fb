"""Plans a config for devices that are not there, compiles its programs, and judges the result."""

import concurrent.futures
import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from nebulajax.config import check_options, read_config
from nebulajax.engine.settling import settle_config
from nebulajax.errors import ConfigError
from nebulajax.hardware.cards import CARDS, GIB, MIB, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.hardware.processes import python_command, worker_environment
from nebulajax.kv.banks import BANKS
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.planning.placement import devices_needed
from nebulajax.planning.plan import Plan, WorkerPlan, make_plan
from nebulajax.protocol.messages import STAGES, Job
from nebulajax.protocol.start import Setup
from nebulajax.text.progress import progress
from nebulajax.tools.check.job_times import roofline_ms

_MACHINES = {
    "rtx4090x4": ("rtx4090", 4),
    "rtx4090": ("rtx4090", 1),
    "h100": ("h100", 1),
    "h100x8": ("h100", 8),
    "h100x8-32b": ("h100", 8),
    **{f"h100-{head}": ("h100", 1) for head in ("dspark", "dflash", "eagle3", "mtp")},
    "h100x8-dspark": ("h100", 8),
    "v5e": ("v5e", 4),
    "v5e-8b": ("v5e", 4),
}
_HOST_BYTES_A_DEVICE = 64 * GIB
_VECTOR_BYTES = 64 * MIB  # Norms and biases are widened as they load, which the plan leaves out.
_MOST_COMPILES = 8  # At once. Each takes a gigabyte or two.

Facts = dict[str, Any]


def plan_absent(source: str | None, options: Mapping[str, Any], cards: Sequence[str]) -> Plan:
    """One of `cards` stands for as many as the config needs. With none, it is the config's own."""
    if unknown := [name for name in cards if name not in CARDS]:
        raise ConfigError(f"Unknown card {unknown[0]!r}; use {', '.join(CARDS)}.")
    options = {**options, "load_format": "dummy"}
    platform = ((read_config(source) if source else {}) | check_options(options)).get("platform")
    usual, count = _MACHINES.get(source or "", (None, 1))
    if not cards and platform == "cpu":
        return make_plan(*settle_config(source, options))
    if not cards and not usual:
        raise ConfigError(f"Name a config, or what to check for with --cards: {', '.join(CARDS)}.")
    names = list(cards) or [str(usual)]
    if len({CARDS[name].platform for name in names}) > 1:
        raise ConfigError("One engine cannot use both GPUs and TPUs; name one kind in --cards.")

    def machine_of(names: list[str]) -> Machine:
        devices = tuple(Device(CARDS[name], CARDS[name].memory_bytes) for name in names)
        return Machine(free_host_bytes=len(names) * _HOST_BYTES_A_DEVICE, devices=devices)

    options["platform"] = CARDS[names[0]].platform
    config, machine = settle_config(
        source, options, machine_of(names * (1 if names[1:] else count))
    )
    if len(names) == 1:
        machine = machine_of(names * max(devices_needed(config), 1))
    return make_plan(config, machine)


def check_plan(plan: Plan, context: int, *, all_buckets: bool) -> Facts:
    tasks = {
        _task_of(worker, setup): (worker.start.setups, setup.role, all_buckets)
        for worker in plan.workers
        for setup in worker.start.setups
    }
    for setups, _, _ in tasks.values():
        _require_compiler(setups[0].card.platform)
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILES)) as threads:
        results = threads.map(lambda task: _compile(*task), tasks.values())
        compiled = dict(zip(tasks, progress("Compiling", results, total=len(tasks)), strict=True))
    workers = [_describe(worker, compiled, context) for worker in plan.workers]
    problems = list(dict.fromkeys(each for worker in workers for each in worker.pop("problems")))
    return {
        "ok": not problems,
        "problems": problems,
        "jax": importlib.metadata.version("jax"),
        "max_model_len": plan.context,
        "workers": workers,
    }


def _task_of(worker: WorkerPlan, setup: Setup) -> tuple[bytes, str]:
    """Workers that are alike are compiled once."""
    return msgspec.msgpack.encode(worker.start.setups), setup.role


def _describe(
    worker: WorkerPlan, compiled: Mapping[tuple[bytes, str], list[Facts]], context: int
) -> Facts:
    budget = worker.budget
    setups = worker.start.setups
    assert budget is not None
    programs = []
    rooflines = {}
    problems = []
    for setup in setups:
        role = setup.role
        rooflines[f"{role} {Job.PREFILL}"] = roofline_ms(setup, Job.PREFILL, context)
        rooflines[str(STAGES[role])] = roofline_ms(setup, STAGES[role], context)
        # A CPU's temporaries are part of its process's allowance.
        allowed = budget.models[role].job_bytes if worker.devices else 0
        planned = budget.models[role].weight_bytes
        for facts in compiled[_task_of(worker, setup)]:
            name = f"{role}: {facts['name']}"
            programs.append(facts | {"name": name})
            problems += [f"{name} {fault}" for fault in faults_of(facts, setup, allowed)]
            held = facts.get("weight_bytes", 0)
            if allowed and held > planned + _VECTOR_BYTES:
                problems.append(f"{name} has {held:,} bytes of weights, not {planned:,}")
    temp_bytes = max(program.get("temp_bytes", 0) for program in programs)
    tokens = budget.pages * PAGE_TOKENS
    allowances = budget.models.values()
    return {
        "role": worker.role,
        "device": setups[0].card.name,
        "devices": setups[0].shards,
        "weight_bytes": sum(each.weight_bytes for each in allowances),
        "temp_bytes": temp_bytes,
        "staging_bytes": sum(each.staging_bytes for each in allowances),
        "kv_bytes": sum(tokens * each.token_bytes + each.state_plan.nbytes for each in allowances),
        "kv_tokens": tokens,
        "share_bytes": budget.share_bytes or None,
        "roofline_ms": rooflines,
        "programs": programs,
        "problems": problems,
    }


def faults_of(facts: Facts, setup: Setup, allowed_bytes: int) -> list[str]:
    if "error" in facts:
        return [f"did not compile: {facts['error']}"]
    faults = {
        "does not update the device cache in place": facts["aliased_bytes"] < facts["pool_bytes"],
        "copies an array of the device cache": facts["pool_copies"],
        "computes values twice to save memory": facts["recomputes"],
        "has launches outside CUDA graphs": facts.get("outside_graphs"),
    }
    if allowed_bytes:
        needed = facts["temp_bytes"] + BANKS * facts["result_bytes"] + facts.get("lasting_bytes", 0)
        faults[f"needs {needed:,} bytes, and {allowed_bytes:,} were planned"] = (
            needed > allowed_bytes
        )
    if setup.card.platform == "gpu" and "needs_attention_kernel" in facts:
        attention = [each for each in facts["kernels"] if each["name"] == "paged_attention"]
        faults["lacks the attention kernel"] = facts["needs_attention_kernel"] and not attention
        faults["attends without tensor cores"] = not all(e["tensor_cores"] for e in attention)
    for kernel in facts.get("kernels", ()):
        if kernel["spill_bytes"]:
            faults[f"spills registers in {kernel['name']}"] = True
    return [fault for fault, is_present in faults.items() if is_present]


def _require_compiler(platform: str) -> None:
    if platform == "gpu" and not importlib.metadata.entry_points(group="jax_plugins"):
        raise ConfigError("Compiling for a GPU needs the check extra: pip install '.[check]'.")
    if platform == "tpu" and not importlib.util.find_spec("libtpu"):
        raise ConfigError("Compiling for a TPU needs the tpu extra: pip install '.[tpu]'.")


def _compile(setups: list[Setup], role: str, all_buckets: bool) -> list[Facts]:
    which = "all" if all_buckets else "largest"
    command = python_command("nebulajax.tools.check.compiler", role, which)
    done = subprocess.run(
        [*_without_network(), *command],
        env=worker_environment("cpu", ["cpu"] * setups[0].shards)
        | {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"},
        input=msgspec.msgpack.encode(setups),
        capture_output=True,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        print(said[-4000:], file=sys.stderr)
        errors = [line for line in said.splitlines() if "Error" in line]
        return [{"name": "a program", "error": (errors or [f"status {done.returncode}"])[-1][:300]}]
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def _without_network() -> list[str]:
    """libtpu asks a cloud's metadata address about its machine. Compiling needs no answer."""
    if importlib.util.find_spec("libtpu") and sys.platform == "linux":
        for prefix in (["unshare", "-n"], ["unshare", "-rn"]):
            if not subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
                return prefix
    return []
