"""What NVIDIA's assembler makes of one of our kernels."""

import functools
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from nebulajax.kernels.gpu.mosaic import ROWS, THREADS
from nebulajax.kernels.gpu.packing import BLOCK

_WEIGHTS_A_TRIP = ROWS * BLOCK // THREADS  # For one thread, in a matmul's loop.


@functools.cache
def inspect_kernel(name: str, ptx: Path) -> dict[str, Any]:
    text = ptx.read_text()
    (architecture,) = re.findall(r"^\.target (\w+)", text, re.MULTILINE)
    cubin = f"{ptx}.cubin"
    said = _run("ptxas", "-v", f"-arch={architecture}", str(ptx), "-o", cubin).stderr
    facts = {
        "name": name,
        "tensor_cores": bool(re.search(r"\b(wg)?mma\.", text)),
        "asynchronous_loads": "cp.async" in text,
        "registers": max(map(int, re.findall(r"Used (\d+) registers", said))),
        "spill_bytes": max(map(int, re.findall(r"(\d+) bytes spill", said))),
    }
    if name == "packed_matmul":
        loop = instructions_in_loop(_run("nvdisasm", "--print-code", cubin).stdout)
        facts["instructions_a_weight"] = loop and loop / _WEIGHTS_A_TRIP
    return facts


def instructions_in_loop(sass: str) -> int | None:
    """In the shortest loop that has all the products: loads, waits and products included."""
    labels = {}
    instructions: list[str] = []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*);", sass, re.M):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    products = [at for at, text in enumerate(instructions) if re.search(r"\bH(G)?MMA", text)]
    lengths = [
        end + 1 - start
        for end, text in enumerate(instructions)
        if (branch := re.search(r"\bBRA\b.*(\.L\w+)", text))
        and (start := labels[branch[1]]) <= products[0] <= products[-1] <= end
    ]
    return min(lengths, default=None)


def _run(tool: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    found = [str(path) for folder in folders for path in Path(folder).glob(f"*/bin/{tool}")]
    program = max(found, default=shutil.which(tool) or tool)
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=True)
