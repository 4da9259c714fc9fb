import pytest

from nebulajax.hardware.allowance import free_host_bytes, usable_threads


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


@pytest.mark.parametrize(
    ("line", "files", "threads"),
    [
        ("0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 250000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_containers_quota_bounds_the_threads(tmp_path, monkeypatch, line, files, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert usable_threads(tmp_path) == threads
