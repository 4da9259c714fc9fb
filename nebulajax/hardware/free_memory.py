"""The memory that this process could really get, which in a container is not the machine's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups of version 2, and then 1: the folder, the limits, the use, and the file cache in it.
_VERSIONS = {
    "": ("", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Any group above ours may have a limit, and a container sees its own as the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        for controller in _VERSIONS.keys() & controllers.split(","):
            mount, limits, usage, prefix = _VERSIONS[controller]
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents)):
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
