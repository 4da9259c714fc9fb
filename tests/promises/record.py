"""Records a release: its surface, and one of each kind of file that it stores.

    PYTHONPATH=ITS_CHECKOUT python tests/promises/record.py tests/promises/releases/COMMIT

The tests hold the code to every folder in `releases`. A folder is never changed afterwards.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import surface

from tests.support.serving import serving

CONFIG = {"version": 1, "model": "random:tiny", "draft_model": "random:tiny-draft", "depth": 3}
CONFIG |= {"platform": "cpu", "lookup": True, "slack_ms": 2.5, "worker_devices": "0,cpu"}


def write_inputs(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
    lines = [f"{name} = {json.dumps(value)}\n" for name, value in CONFIG.items()]
    (folder / "config.toml").write_text("".join(lines))
    rows = ["id,prompt", "a,Hello", 'b,"猫, or dog?"', "c,too,many", "d,Goodbye", "e,Again"]
    (folder / "prompts.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    requests = [json.dumps(request) + "\n" for request in surface.OPENAI_REQUESTS]
    (folder / "requests.jsonl").write_text("".join(requests))
    (folder / "distill.txt").write_text("".join(f"Count to {n}\n" for n in range(20)))


def store_files(folder):
    surface.run("profile", [*surface.TINY_FLAGS, "--output=profile.json"], folder)
    surface.run("simulate", [*surface.SIMULATE, "--trace=timeline.json"], folder)
    surface.run("selftest", [*surface.SELFTEST, "--output=selftest.json"], folder)
    batch = [sys.executable, "-m", "launch.generate", *surface.BATCH, "--output=results.jsonl"]
    assert subprocess.run(batch, cwd=folder).returncode == 1, "it has a bad row"
    batch = [sys.executable, "-m", "launch.run_batch", *surface.OPENAI_BATCH]
    assert subprocess.run(batch, cwd=folder).returncode == 1, "it has a bad request"

    surface.run("distill", [*surface.HEAD, "--output=head"], folder)
    shutil.rmtree(folder / "head/checkpoints")
    surface.run("distill", [*surface.DISTILL, "--output=distilled"], folder)
    shutil.rmtree(folder / "distilled/checkpoints")
    command = [sys.executable, "-m", "launch.distill", *surface.DISTILL, "--output=interrupted"]
    with psutil.Popen([*command, "--checkpoint_every_s=0"], cwd=folder) as process:
        while not any((folder / "interrupted/checkpoints").glob("[3-9]")):
            time.sleep(0.001)
        for each in [*process.children(), process]:
            each.kill()
    assert not (folder / "interrupted/model.safetensors").exists()
    for marker in folder.rglob("commit_success.txt"):  # Orbax writes this machine's path there.
        marker.write_text("")


def describe(folder):
    options = surface.TINY | {"draft_model": "random:tiny-draft", "admin_key": "key"}
    with serving("random:tiny", **options) as (http, _):
        http.headers["Authorization"] = "Bearer key"
        served = {"routes": surface.routes(http), "metrics": surface.metrics(http)}
    return served | {
        "library": surface.library(),
        "configs": surface.configs(),
        "flags": {command: surface.flags(command) for command in surface.commands()},
        "reports": {
            command: surface.shape(json.loads(surface.run(command, [*flags, "--json"], folder)))
            for command, flags in surface.REPORTS.items()
        },
    }


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)  # So that `launch` is the release's.
    write_inputs(folder)
    store_files(folder)
    # A line for each command, route and so on.
    parts = [
        f'"{part}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in own.items()) + "\n}"
        for part, own in describe(folder).items()
    ]
    (folder / "surface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
