"""Machines whose memory is split into nodes, each nearest to some of the cores."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Collection
from pathlib import Path

_NODES = Path("/sys/devices/system/node")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # Linux's numbers for the call.
_INTERLEAVE = 3
_WORD_BITS = 64


def node_of_each_core(nodes: Path = _NODES) -> dict[int, int]:
    """It is empty where the system does not say."""
    return {
        int(core.name.removeprefix("cpu")): int(core.parent.name.removeprefix("node"))
        for core in nodes.glob("node[0-9]*/cpu[0-9]*")
    }


def by_node(cores: Collection[int], nodes: Path = _NODES) -> list[int]:
    """A node's cores together, so that a worker which takes the next few stays on one node."""
    node_of = node_of_each_core(nodes)
    return sorted(cores, key=lambda core: (node_of.get(core, 0), core))


def interleave_memory(nodes: Path = _NODES) -> int:
    """Spreads this thread's new memory, and its later threads', over the nodes of its cores.

    Or the weights would lie wherever they were loaded, and all cores would wait on one node.
    Returns the system's error, or 0. A container may refuse, which only costs speed.
    """
    node_of = node_of_each_core(nodes)
    if not node_of or platform.machine() not in _SET_MEMPOLICY or _has_a_policy():
        return 0
    used = {node_of.get(core, 0) for core in os.sched_getaffinity(0)}
    if len(used) < 2:
        return 0
    mask = (ctypes.c_uint64 * (max(used) // _WORD_BITS + 1))()
    for node in used:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    arguments = _SET_MEMPOLICY[platform.machine()], _INTERLEAVE
    bits = ctypes.c_ulong(len(mask) * _WORD_BITS + 1)
    system = ctypes.CDLL(None, use_errno=True)
    has_failed = system.syscall(*map(ctypes.c_long, arguments), mask, bits)
    return ctypes.get_errno() if has_failed else 0


def _has_a_policy() -> bool:
    """Whether the user chose one, as with `numactl`."""
    with contextlib.suppress(OSError), open("/proc/self/numa_maps", encoding="utf-8") as maps:
        return maps.readline().split()[1] != "default"
    return False
