"""Compiles one model's programs with no device or weights, and prints what the compiler made.

`python -m nebulajax.tools.check.compiler ROLE largest|all` reads the list of a worker's `Setup`s.
"""

import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec

from nebulajax.programs.compiling import Programs, chunks_of, compiler_options, gather_sizes
from nebulajax.programs.round_programs import RoundPrograms
from nebulajax.protocol.messages import Role
from nebulajax.protocol.start import Setup
from nebulajax.tools.check.absent import absent_devices
from nebulajax.tools.check.machine_code import inspect_kernel

_MOSAIC_DUMP = "MOSAIC_GPU_DUMP_TO"
_KINDS = {
    Role.DRAFT: ("catch up", "propose"),
    Role.TARGET: ("edit", "select", "forward", "logits", "commit", "score prompt"),
}
_WITH_WEIGHTS = ("catch up", "propose", "forward")  # They update the cache, and others the table.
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


def _inspect_dump(folder: Path, hlo: str) -> dict[str, Any]:
    """Mosaic compiles each kernel once in a process, so some may be an earlier program's."""
    (path,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    named = {
        e: e.stem.rpartition("_")[0] for e in sorted(Path(os.environ[_MOSAIC_DUMP]).glob("*.ptx"))
    }
    kernels = [inspect_kernel(name, ptx) for ptx, name in named.items() if f"/{name}/" in hlo]
    thunks = path.read_text()
    return {
        "outside_graphs": outside_graphs(thunks),
        "launches": launches(thunks),
        "kernels": kernels,
    }


def examine(traced: jax.stages.Traced, platform: str, updated: Any = ()) -> dict[str, Any]:
    """`updated` has the large arrays that the program must change in place, on one device."""
    with tempfile.TemporaryDirectory() as folder:
        options = compiler_options(platform)
        if platform == "gpu":
            options["xla_dump_to"] = folder
        compiled = traced.lower().compile(options)
        memory = compiled.memory_analysis()
        hlo = compiled.as_text() or ""
        facts = _inspect_dump(Path(folder), hlo) if platform == "gpu" else {}
    assert memory is not None
    arrays = jax.tree.leaves(updated)
    return facts | {
        "temp_bytes": memory.temp_size_in_bytes,
        "result_bytes": memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "aliased_bytes": memory.alias_size_in_bytes,
        "pool_bytes": _nbytes(arrays),
        "pool_copies": sum(pool_copies(hlo, each) for each in set(arrays) if each.ndim > 1),
        "recomputes": bool(re.search(r"\.remat\d* = ", hlo)),
    }


def _nbytes(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def _has_attention_kernel(programs: Programs) -> bool:
    spec = programs.setup.weights.spec.shard(programs.setup.shards)
    return any(programs.kernels.takes_any_rows(e.heads, e.head_dim) for e in spec.attentions)


def _examine_round(programs: RoundPrograms, role: Role, which: str) -> Iterator[dict[str, Any]]:
    model = programs.models[role]
    platform = model.setup.card.platform
    recipes = {
        key: recipe for key, recipe in programs.recipes().items() if key.kind in _KINDS[role]
    }
    largest = {key.kind: key for key in recipes}
    # The smallest pass has other kernels than the largest.
    smallest = [key for key in recipes if key.kind == "forward"][:1]
    lasting = []
    if role is Role.TARGET:
        lasting = [programs.table, programs.final_states, programs.logits, programs.mask_table]
    for key in recipes if which == "all" else dict.fromkeys([*smallest, *largest.values()]):
        facts: dict[str, Any] = {"name": f"{key.kind} {key.size}" if key.size else key.kind}
        facts["lasting_bytes"] = _nbytes(lasting)  # They stay on the device beside the cache.
        updated = [] if key.kind in ("logits", "score prompt") else [programs.table.tokens]
        if key.kind in _WITH_WEIGHTS:
            updated = model.layers
            facts["weight_bytes"] = _nbytes(model.weights) // model.shards.count
            # A head's KV needs no attention.
            attends = key.kind != "catch up" or not model.setup.limits.lag
            facts["needs_attention_kernel"] = attends and _has_attention_kernel(model)
        yield facts | examine(recipes[key].trace(), platform, updated)


def _examine_copies(model: Programs, which: str) -> Iterator[dict[str, Any]]:
    setup = model.setup
    platform = setup.card.platform
    chunks = chunks_of(setup, paged=setup.pinned_pages > 0)  # The fallback's too.
    for chunk in filter(None, chunks if which == "all" else chunks[1:]):
        facts = examine(model.trace_scatter(chunk), platform, model.layers)
        yield {"name": f"restore {chunk.pieces}x{chunk.piece_tokens}"} | facts
    size = gather_sizes(setup)[-1]
    facts = examine(
        model.trace_gather(size, fills_buffer=setup.wants_direct_copies), platform, model.layers
    )
    yield {"name": f"write-back {size}"} | facts | {"pool_bytes": 0}


def main(role: str, which: str) -> None:
    setups = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Setup])
    absent = absent_devices(card := setups[0].card, setups[0].shards)
    with contextlib.nullcontext(list[Any]()) if card.platform == "cpu" else absent as devices:
        programs = RoundPrograms({setup.role: Programs(setup, devices) for setup in setups})
        found = list(_examine_round(programs, Role(role), which))
        found += _examine_copies(programs.models[Role(role)], which)
        print(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ[_MOSAIC_DUMP]:
        main(*sys.argv[1:])
