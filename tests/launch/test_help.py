"""`--help`, and config files that hold any flag."""

import json
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import launch
from launch.command import JOBS
from launch.help import GROUPED
from nebulajax import ConfigError
from nebulajax.config import OPTION_TYPES, read_config
from tests.promises import surface
from tests.support.launching import launch as run_job

ROOT = Path(__file__).parents[2]
# Reads the flags as `serve` does, and prints them in place of serving.
SHOW_FLAGS = """
import json, runpy
from absl import flags
from launch import common
from nebulajax.config import read_config
def show():
    given = flags.FLAGS
    print(json.dumps([given.flag_values_dict(), read_config(given.config)], default=str))
common.run = lambda main, run=common.run, **more: run(show)
runpy.run_module("launch.serve", run_name="__main__", alter_sys=True)
"""


@pytest.mark.parametrize("job", ["serve", "generate", "chat"])
def test_help_has_examples_then_ten_flags_then_groups(job):
    done = run_job(job, "some/model", "-h")
    _, examples, first, *groups = done.stdout.split("\n\n")
    assert done.returncode == 0 and f"nebulajax {job} " in examples
    assert first.startswith("Most used:") and len(re.findall(r"^  --", first, re.M)) == 10
    listed = re.findall(r"^  --(\w+)", done.stdout, re.M)
    assert len(listed) == len(set(listed)) and set(listed) >= set(OPTION_TYPES)
    assert not any(group.startswith("This job") for group in groups)


def test_every_option_has_a_group_and_every_job_a_name():
    assert set(OPTION_TYPES) <= GROUPED
    assert sorted(job.replace("-", "_") for job in JOBS) == surface.commands()


def test_the_docs_spell_the_command_one_way():
    modules = "|".join(module.name for module in pkgutil.iter_modules(launch.__path__))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert not re.findall(rf"launch\.(?:{modules})\b", page.read_text(encoding="utf-8")), page


def flags_with(tmp_path, content, line=""):
    (tmp_path / "config").write_text(content)
    command = [sys.executable, "-c", SHOW_FLAGS, f"--config={tmp_path}/config", *shlex.split(line)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_file_holds_any_flag_and_the_command_line_wins(tmp_path):
    content = """
        config = "tiny"
        port = 9
        drain-s = 1.5
        access_log = false
        api_key = ["a", "b,c"]
        served_model_name = ["m", "n"]
        allowed_origins = ["https://app.test"]
        max-model-len = "2k"
        max_num_seqs = 3
        temperature = 0
    """
    done = flags_with(tmp_path, content, "--port 7")
    given, options = json.loads(done.stdout)
    assert (given["port"], given["drain_s"], given["access_log"]) == (7, 1.5, False)
    assert (given["api_key"], given["served_model_name"]) == ("a\nb,c", ["m", "n"])
    assert json.loads(given["allowed_origins"]) == ["https://app.test"]
    assert options == read_config("tiny") | {"max_model_len": 2000, "max_target_batch": 3}
    assert "Ignoring temperature" in done.stderr
    with pytest.raises(ConfigError, match="Unknown option 'port'"):  # The library has no flags.
        read_config(tmp_path / "config")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('api_key = "secret"\nport = "high"', "high"),
        ('api_key = "secret"\nprot = 1', "did you mean port?"),
        ("max-model-len = 8\nmax_model_len = 9", "twice"),
    ],
)
def test_a_mistake_in_a_file_names_the_file_and_no_key(tmp_path, content, said):
    done = flags_with(tmp_path, content)
    assert done.returncode == 1 and said in done.stderr and str(tmp_path) in done.stderr
    assert "secret" not in done.stderr and "Traceback" not in done.stderr
