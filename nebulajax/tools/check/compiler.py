"""Compiles one job of a model with no device or weights, and prints what the compiler made.

`python -m nebulajax.tools.check.compiler JOB largest|all` reads a list of `Setup`s: one, or
for the job `round` all that a worker has.
"""

import contextlib
import functools
import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec

from nebulajax.programs.buckets import buckets_of, scoring_sizes
from nebulajax.programs.compiling import Programs, chunks_of, compiler_options
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.protocol.messages import Job
from nebulajax.protocol.start import Setup
from nebulajax.tools.check.absent import absent_devices

_MOSAIC_DUMP = "MOSAIC_GPU_DUMP_TO"
# All that may yield a whole layer of the cache. The contents of a fusion are listed too.
_IN_PLACE = {
    "parameter",
    "get-tuple-element",
    "bitcast",
    "fusion",
    "scatter",
    "dynamic-update-slice",
    "custom-call",  # Ours write in place. Had they needed a copy, it would be listed.
}


def pool_copies(hlo: str, layer: jax.ShapeDtypeStruct) -> int:
    """The instructions that make a second array of the layer's size."""
    made = re.findall(r"= \(?[a-z]+\d+\[([\d,]+)\]\S*(?: \S+\[\S+)*? ([a-z-]+)\(", hlo)
    return sum(
        opcode not in _IN_PLACE | {"tuple", "while", "conditional", "call", "opt-barrier"}
        and math.prod(map(int, sizes.split(","))) == math.prod(layer.shape)
        for sizes, opcode in made
    )


def outside_graphs(thunks: str) -> int:
    """The launches that are not part of a CUDA graph. Those inside one are indented."""
    return len(re.findall(r"^\d+: k(?!CommandBuffer)", thunks, re.MULTILINE))


def launches(thunks: str) -> int:
    """Those of one pass: the ones that always run, and the inside of the longest loop, once."""
    own = 0
    loops = [0]
    inside = ""
    depth = 0
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", thunks, re.MULTILINE):
        inside = inside if len(indent) > depth else ""
        if not inside and kind in ("While", "Conditional"):
            inside = kind
            depth = len(indent)
            loops.append(0)
        elif kind not in ("CommandBuffer", "Sequential"):
            own = own + (not inside)
            loops[-1] = loops[-1] + (inside == "While")
    return own + max(loops)


@functools.cache
def inspect_kernel(ptx: Path) -> dict[str, Any]:
    text = ptx.read_text()
    (architecture,) = re.findall(r"^\.target (\w+)", text, re.MULTILINE)
    command = [_ptxas(), "-v", f"-arch={architecture}", str(ptx), "-o", f"{ptx}.cubin"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", text)),
        "asynchronous_loads": "cp.async" in text,
        "registers": max(map(int, re.findall(r"Used (\d+) registers", said))),
        "spill_bytes": max(map(int, re.findall(r"(\d+) bytes spill", said))),
    }


def _ptxas() -> str:
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    found = [str(path) for folder in folders for path in Path(folder).glob("*/bin/ptxas")]
    return max(found, default=shutil.which("ptxas") or "ptxas")


def _inspect_dump(folder: Path, hlo: str) -> dict[str, Any]:
    """Mosaic compiles each kernel once in a process, so some may be an earlier program's."""
    (path,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    named = {
        e: e.stem.rpartition("_")[0] for e in sorted(Path(os.environ[_MOSAIC_DUMP]).glob("*.ptx"))
    }
    kernels = [
        {"name": name} | inspect_kernel(ptx) for ptx, name in named.items() if f"/{name}/" in hlo
    ]
    thunks = path.read_text()
    return {
        "outside_graphs": outside_graphs(thunks),
        "launches": launches(thunks),
        "kernels": kernels,
    }


def examine(traced: jax.stages.Traced, platform: str, *models: Programs) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        options = compiler_options(platform)
        if platform == "gpu":
            options["xla_dump_to"] = folder
        compiled = traced.lower().compile(options)
        memory = compiled.memory_analysis()
        hlo = compiled.as_text() or ""
        facts = _inspect_dump(Path(folder), hlo) if platform == "gpu" else {}
        facts["needs_attention_kernel"] = any(map(_has_attention_kernel, models))
    assert memory is not None
    arrays = jax.tree.leaves([own.layers for own in models])
    return facts | {
        "weight_bytes": sum(
            each.size * each.dtype.itemsize // own.shards.count
            for own in models
            for each in own.weights
        ),
        "temp_bytes": memory.temp_size_in_bytes,
        "result_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "aliased_bytes": memory.alias_size_in_bytes,
        "pool_bytes": sum(each.size * each.dtype.itemsize for each in arrays),
        "pool_copies": sum(pool_copies(hlo, each) for each in set(arrays) if each.ndim > 1),
        "recomputes": bool(re.search(r"\.remat\d* = ", hlo)),
    }


def _has_attention_kernel(programs: Programs) -> bool:
    spec = programs.setup.weights.spec.shard(programs.setup.shards)
    return any(programs.kernels.takes_any_rows(e.heads, e.head_dim) for e in spec.attentions)


def _examine_job(programs: Programs, job: Job, which: str) -> Iterator[dict[str, Any]]:
    setup = programs.setup
    platform = setup.card.platform
    buckets = buckets_of(setup)
    # A target's shorter prefills are its verify programs.
    shared = buckets.get(Job.VERIFY, ()) if job is Job.PREFILL else ()
    own = [bucket for bucket in buckets[job] if bucket not in shared] or buckets[job][-1:]
    for bucket in own if which == "all" else own[-1:]:
        name = f"{job} {bucket.rows if job is Job.DRAFT else bucket.tokens}"
        facts = examine(programs.trace_job(job, bucket), platform, programs)
        if job is Job.PREFILL and setup.limits.lag:  # A head's KV needs no attention.
            facts["needs_attention_kernel"] = False
        yield {"name": name + " greedy" * bucket.greedy} | facts
    sizes = scoring_sizes(setup) if job is Job.VERIFY else ()
    for size in sizes if which == "all" else sizes[-1:]:
        yield {"name": f"scoring {size}"} | examine(programs.trace_scoring(size), platform)
    chunks = chunks_of(setup, direct=setup.pinned_pages > 0)
    for chunk in filter(None, chunks[0 if which == "all" else 1 :] if job is Job.PREFILL else ()):
        facts = examine(programs.trace_scatter(chunk), platform, programs)
        yield {"name": f"restore {chunk.pieces}x{chunk.piece_tokens}"} | facts


def _examine_round(models: list[Programs], which: str) -> Iterator[dict[str, Any]]:
    programs = RoundPrograms({each.setup.role: each for each in models})
    platform = programs.target.setup.card.platform
    role = programs.target.setup.role
    for bucket in programs.buckets if which == "all" else programs.buckets[-1:]:
        facts = examine(programs.trace_round(bucket), platform, *models)
        yield {"name": f"round {bucket.tokens}"} | facts
    size = programs.gather_sizes[-1]
    facts = examine(programs.trace_gather(role, size), platform, programs.target)
    yield {"name": f"write-back {size}"} | facts | {"pool_bytes": 0}


def main(job: str, which: str) -> None:
    setups = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Setup])
    absent = absent_devices(card := setups[0].card, setups[0].shards)
    with contextlib.nullcontext(list[Any]()) if card.platform == "cpu" else absent as devices:
        models = [Programs(setup, devices) for setup in setups]
        is_round = job == "round"
        found = (
            _examine_round(models, which) if is_round else _examine_job(models[0], Job(job), which)
        )
        print(json.dumps(list(found)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ[_MOSAIC_DUMP]:
        main(*sys.argv[1:])
