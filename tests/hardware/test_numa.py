import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nebulajax.hardware.numa import by_node


def machine(folder, nodes):
    for core, node in nodes.items():
        (folder / f"node{node}" / f"cpu{core}").mkdir(parents=True)
        (folder / f"node{node}" / "cpulist").touch()
    return folder


def test_a_nodes_cores_are_handed_out_together(tmp_path):
    nodes = machine(tmp_path, {core: core // 2 % 2 for core in range(12)})
    assert by_node(range(1, 12), nodes) == [1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11]
    assert by_node([3, 1], tmp_path / "absent") == [1, 3]


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs a kernel with NUMA")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("count", "policy"), [(1, "default"), (2, "interleave")])
def test_memory_is_interleaved_only_over_several_nodes(tmp_path, count, policy):
    """The nodes are made up. The kernel is real, and leaves out those that it lacks."""
    cores = sorted(os.sched_getaffinity(0))
    machine(tmp_path, {core: place % count for place, core in enumerate(cores)})
    script = (
        "import sys, pathlib; from nebulajax.hardware.numa import interleave_memory\n"
        "print(interleave_memory(pathlib.Path(sys.argv[1])))\n"
        "print(open('/proc/self/numa_maps').readline().split()[1])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    refusal, found = printed.split()
    if int(refusal) in (errno.EPERM, errno.ENOSYS):
        pytest.skip("this container does not allow a memory policy")
    assert found.startswith(policy)
