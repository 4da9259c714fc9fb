"""Helper processes: each sees only its own devices, and ends with the one that started it."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

_FIRST_TPU_PORT = 8476
TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


def python_command(module: str, *arguments: object) -> list[str]:
    """`-m` rather than multiprocessing, whose spawn would run the user's script again."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def start_helper(
    command: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        # Ctrl-C is for the front end to act on. In a session of its own, Linux would give each
        # worker as much of the cores as the front end, however nice it was.
        process_group=0,
    )


def worker_environment(
    platform: str, ids: Sequence[str] = ("0",), *, share: float = 1, native_threads: bool = False
) -> dict[str, str]:
    """JAX reads all of this as it loads, so it must be set from outside.

    `ids` are its devices', and `share` is of a GPU's memory. The CPU acts as that many devices.
    """
    environment = {
        **child_environment(),
        "JAX_ENABLE_COMPILATION_CACHE": "0",  # `programs.cache` takes its place.
        "JAX_NUM_CPU_DEVICES": str(len(ids) if platform == "cpu" else 1),
        "JAX_PLATFORMS": "cuda" if platform == "gpu" else platform,
        "JAX_ENABLE_X64": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if native_threads:
        environment["PJRT_NPROC"] = "1"  # XLA's threads would fight the kernels' for the cores.
    if platform == "cpu":  # Huge pages for XLA's arrays: fewer faults, and fewer TLB misses.
        environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    if platform == "gpu":
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
        environment["XLA_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # One piece cannot fragment.
    if platform == "tpu":
        environment["TPU_VISIBLE_CHIPS"] = ",".join(ids)
        environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] = TPU_BOUNDS[len(ids)]
        environment["TPU_PROCESS_BOUNDS"] = TPU_BOUNDS[1]
        port = str(_FIRST_TPU_PORT + int(ids[0]))
        environment["TPU_PROCESS_PORT"] = port
        environment["TPU_PROCESS_ADDRESSES"] = f"localhost:{port}"
        environment |= {"CLOUD_TPU_TASK_ID": "0", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    return environment


def child_environment() -> dict[str, str]:
    # The child must import the same packages, however this process found them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses it beside its new name.
    return environment


def trim_heap() -> None:
    """Returns freed memory to the system. A compile leaves hundreds of megabytes of it."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def exit_with_parent(parent_pid: int) -> None:
    """A pipe or socket could not tell, since a fork of the parent may hold it open."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.25)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
