import pytest

from nebulajax.hardware.free_memory import free_host_bytes


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        (
            "0::/pod/app",
            "pod",
            {
                "memory.max": 900,
                "memory.current": 500,
                "memory.stat": "active_file 30\ninactive_file 70\nshmem 9",
            },
        ),
        (
            "4:memory:/docker/1",
            "memory",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 500,
                "memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
        ),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(tmp_path, line, folder, files):
    files = {f"sys/fs/cgroup/{folder}/{name}": value for name, value in files.items()}
    for name, value in (
        files | {"proc/self/cgroup": line, "sys/fs/cgroup/pod/app/memory.max": "max"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert free_host_bytes(tmp_path) == 500 and free_host_bytes(tmp_path / "none") > 1e8
