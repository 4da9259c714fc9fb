"""A Ray cluster of two hosts, in network namespaces with no route out.

Ray's head asks cloud metadata addresses about its machine, so it is never started anywhere else.
`isolated` gives the command that runs a module as the first host, and `cluster` is for that module.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HERE, THERE = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HERE}:6379"


def isolated(*arguments):
    """None if namespaces are not allowed. All its processes end with it."""
    for user in ([], ["--map-root-user"]):
        prefix = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
        trial = ["env", *prefix, "ip", "link", "add", "v0", "type", "veth"]
        if subprocess.run(trial, capture_output=True).returncode == 0:
            return [*prefix, sys.executable, *arguments]
    return None


def sh(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True, stdout=subprocess.DEVNULL)


class OtherHost:
    def __init__(self, pid):
        self.namespace = os.readlink(f"/proc/{pid}/ns/net")

    def link(self, state):
        sh(f"ip link set here {state}")

    def kill(self):
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == self.namespace:
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def cluster(cpus):
    assert os.getpid() == 1 or os.getppid() == 1, "run it by `isolated`"
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "there is a route out"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ |= {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        os.environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        os.environ |= {"RAY_health_check_failure_threshold": "100"}  # A cut host can come back.
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep inf"], stdout=subprocess.PIPE
        )
        holder.stdout.readline()
        there = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        sh(f"ip link add here type veth peer name there netns {holder.pid}")
        for name, address, prefix in [("here", HERE, ()), ("there", THERE, there)]:
            sh(f"ip address add {address}/24 dev {name}", *prefix)
            sh(f"ip link set {name} up", *prefix)
            sh("ip link set lo up", *prefix)
        sh(f"ip address add {HERE}/32 dev lo")  # The link vanishes with the other host.
        ray = f"{Path(sys.executable).with_name('ray')} start --disable-usage-stats"
        ray += f" --num-cpus={cpus} --num-gpus=0 --object-store-memory=200000000"
        sh(f"{ray} --head --include-dashboard=false --node-ip-address={HERE} --port=6379")
        sh(f"{ray} --address={ADDRESS} --node-ip-address={THERE}", *there)
        yield OtherHost(holder.pid)
