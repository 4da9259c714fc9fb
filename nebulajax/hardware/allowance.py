"""The memory and cores that this process can really get: in a container, not the machine's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups of version 2, and then 1: the limits, the use, and the file cache in it.
_VERSIONS = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def usable_threads(root: Path = Path("/")) -> int:
    """With more, they would use up a quota early in each period, and then all stand still."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for controller, folder in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controller else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            counts += [max(math.floor(quota / period + 0.5), 1)] * (quota > 0)
    return min(counts)


def _cgroups(root: Path, wanted: str) -> Iterator[tuple[str, Path]]:
    """Any group above ours may have a limit, and a container sees its own as the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        own = Path(group.lstrip("/"))
        for controller in {"", wanted} & {*controllers.split(",")}:  # Version 2 names none.
            for each in (own, *own.parents):
                yield controller, root / "sys/fs/cgroup" / controller / each


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for controller, folder in _cgroups(root, "memory"):
        limits, usage, prefix = _VERSIONS[controller]
        for limit in limits:
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield room + _file_cache(folder, prefix)


def _file_cache(folder: Path, prefix: str) -> int:
    """The kernel gives it up before it kills anything."""
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    try:
        rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(row[1]) for row in rows if row[0] in names)
