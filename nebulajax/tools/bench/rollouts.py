"""What a trainer pays: for an update, for sleep, and for adapters."""

import dataclasses
import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from nebulajax.engine.llm import InternalLLM
from nebulajax.errors import ConfigError
from nebulajax.inputs import LoRARequest
from nebulajax.models.loading.lora import CONFIG_FILE, adaptable_shapes
from nebulajax.models.spec import ModelSpec
from nebulajax.params import SamplingParams
from nebulajax.programs.compiling import Programs
from nebulajax.programs.weight_cache import load_weights
from nebulajax.tools.bench.turns import Facts, by_turns

ADAPTERS = 4
RANK = 16

_TOPICS = ("the sea", "bread", "gravity", "chess", "Rome", "bees", "sleep", "trains")
_ASKS = ("Explain {} to a child.", "Write a short story about {}.")


def chats(count: int) -> list[list[dict[str, str]]]:
    texts = [ask.format(topic) for ask in _ASKS for topic in _TOPICS]
    return [[{"role": "user", "content": texts[n % len(texts)]}] for n in range(count)]


def measure_update(llm: InternalLLM, repeats: int) -> Facts:
    """Against copying the model's files, and packing what follows them in this process."""
    plan = llm.engine.plan
    folder = plan.target.folder
    if folder is None:
        raise ConfigError("An update is measured on a model that is a folder of safetensors.")
    setups = [setup for worker in plan.workers for setup in worker.start.setups]
    following = [
        s for s in setups if s.weights.lender or s.weights.files == plan.target.weights.files
    ]
    outlines = [(Programs(s), s.with_weights({s.role: s.weights})) for s in following]

    def copy_and_pack() -> None:
        with tempfile.TemporaryDirectory() as copies:
            for path in plan.target.weights.digests:
                shutil.copy(path, copies)
            for programs, setup in outlines:
                load_weights(programs, setup, {}, lambda done: None)

    runs = {"copy_and_pack": copy_and_pack, "update": lambda: llm.update_weights(folder)}
    return by_turns(runs, repeats)


def measure_sleep(llm: InternalLLM) -> Facts:
    """By the host's memory, so it is for a CPU: the workers' own, and the host stores'."""

    def held_bytes() -> int:
        files = [
            path
            for path in Path("/proc/self/fd").iterdir()
            if "nebulajax-kv" in str(path.resolve())
        ]
        pids = [worker["pid"] for worker in llm.stats()["workers"] if worker["pid"]]
        workers = sum(psutil.Process(pid).memory_full_info().uss for pid in pids)
        return workers + sum(512 * path.stat().st_blocks for path in files)

    llm.chat(chats(16), SamplingParams(max_tokens=64), use_tqdm=False)
    awake_bytes = held_bytes()
    began_s = time.perf_counter()
    llm.sleep()
    asleep_s = time.perf_counter()
    asleep_bytes = held_bytes()
    llm.wake_up()
    return {
        "awake_gb": awake_bytes / 1e9,
        "share_freed": 1 - asleep_bytes / awake_bytes,
        "sleep_s": asleep_s - began_s,
        "wake_s": time.perf_counter() - asleep_s,
    }


def measure_adapters(
    base: InternalLLM, adapted: InternalLLM, requests: int, tokens: int, repeats: int
) -> Facts:
    """The ratio is the adapted engine's rate over that of one with no room for adapters."""
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    with tempfile.TemporaryDirectory() as folder:
        spec = base.engine.plan.target.weights.spec
        adapters = [
            _random_adapter(spec, Path(folder, str(seed)), seed) for seed in range(ADAPTERS)
        ]
        in_turn = [adapters[index % ADAPTERS] for index in range(requests)]

        def run(llm: InternalLLM, lora_request: Sequence[LoRARequest] | None) -> None:
            salted = dataclasses.replace(params, cache_salt=str(time.time_ns()))
            llm.chat(chats(requests), salted, lora_request=lora_request, use_tqdm=False)

        runs = {"adapters": lambda: run(adapted, in_turn), "base": lambda: run(base, None)}
        return by_turns(runs, repeats)


def _random_adapter(spec: ModelSpec, folder: Path, seed: int) -> LoRARequest:
    """On every projection. It is too weak to change how often a draft is right."""
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, (outputs, inputs) in adaptable_shapes(spec).items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        for half, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
            tensors[f"{module}.lora_{half}.weight"] = (
                generator.standard_normal(shape, np.float32) / 300
            )
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / CONFIG_FILE).write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, seed + 1, folder)
