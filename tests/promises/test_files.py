"""What users stored with a release opens whole."""

import json
import subprocess
import sys

import msgspec
import numpy as np
import psutil
import pytest
import safetensors.numpy

from nebulajax import LLM
from nebulajax.config import read_config
from nebulajax.planning.profiles import read_profile
from nebulajax.tools.selftest.page import page_of
from tests.promises import surface
from tests.promises.conftest import RELEASES
from tests.promises.surface import broken, shape
from tests.support.engines import eventually, greedy, token_ids


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["config.json", "config.toml"])
def test_a_config_file(release, name):
    written = read(release / "config.json") | {"worker_devices": (0, "cpu")}
    del written["version"]
    assert read_config(release / name) == written


def test_a_profile(release):
    opened = msgspec.json.decode(msgspec.json.encode(read_profile(release / "profile.json")))
    assert broken(read(release / "profile.json"), opened) == []


def test_a_timeline_is_written_as_it_was(release):
    """Only other programs read it."""
    surface.run("simulate", [*surface.SIMULATE, "--trace=new.json"], release)
    old, new = read(release / "timeline.json"), read(release / "new.json")
    assert broken(shape(old), shape(new)) == [] and new["version"] == old["version"]
    assert {e["name"] for e in old["traceEvents"]} <= {e["name"] for e in new["traceEvents"]}


@pytest.fixture(scope="module")
def selftest_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selftest")
    surface.run("selftest", [*surface.SELFTEST, "--output=new.json"], folder)
    return read(folder / "new.json")


@pytest.mark.slow
def test_a_selftest_report_is_written_as_it_was(release, selftest_report):
    """Only other programs read it."""
    old, new = read(release / "selftest.json"), selftest_report
    assert broken(shape(old), shape(new)) == [] and new["version"] == old["version"]
    kernels, whole, exactness, rounded, attention, jobs = new["parts"].values()
    assert new["ok"] and exactness["same_tokens"] == 6 and rounded["ok"]
    assert all(0 < case["largest_error"] < 1e-4 for case in attention.values())
    assert min(jobs["verify"]["ms"], jobs["restore"]["gb_per_s"], whole["tokens_per_s"]) > 0
    page = page_of(new).splitlines()
    assert len(page) < 60 and sum(line.startswith("ok ") for line in page) == len(new["parts"])
    assert min(kernels["memory"]["gb_per_s"], jobs["step of 1"]["over_roofline"]) > 0


def test_batch_results_resume_and_end_with_the_same_answers(release):
    path = release / "results.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    kept = [line for line in lines if b'"error"' not in line][:2]
    path.write_bytes(b"".join([*kept, *(line for line in lines if b'"error"' in line)]) + b'{"ver')
    command = [sys.executable, "-m", "launch.generate", *surface.BATCH, f"--output={path}"]
    report = json.loads(
        subprocess.run([*command, "--json"], cwd=release, stdout=subprocess.PIPE).stdout
    )
    assert [report[name] for name in ("rows", "resumed", "answered", "failed")] == [5, 2, 2, 1]
    assert path.read_bytes().startswith(b"".join(kept))

    def by_id(lines):
        return {each["index"]: each for each in map(json.loads, lines)}

    new = by_id(path.read_bytes().splitlines())
    for index, old in by_id(lines).items():
        assert broken(shape(old), shape(new[index])) == [] and new[index]["key"] == old["key"]
        for name in ("text", "token_ids") * ("outputs" in old):
            assert new[index]["outputs"][0][name] == old["outputs"][0][name]


def test_a_finished_distill_folder_gives_its_report_and_is_left_alone(release):
    before = {path: path.read_bytes() for path in (release / "distilled").iterdir()}
    flags = [*surface.DISTILL, "--output=distilled", "--export=exported"]
    assert json.loads(surface.run("distill", flags, release)) == read(
        release / "distilled/report.json"
    )
    assert {path: path.read_bytes() for path in (release / "distilled").iterdir()} == before
    weights = (release / "exported/model.safetensors").read_bytes()
    assert weights == before[release / "distilled/model.safetensors"]


@pytest.mark.slow
def test_a_distilled_draft_still_drafts(release):
    options = surface.TINY | {"lookup": False, "draft_model": release / "distilled"}
    with LLM(**options) as llm:
        token_ids(llm, [f"Count to {n}" for n in range(8)], greedy(40))
        assert llm.stats()["accepted_tokens"] > 0.1 * llm.stats()["rounds"]


@pytest.mark.slow
def test_an_interrupted_distill_run_goes_on_from_its_checkpoint(release):
    folder = release / "interrupted"
    answers = (folder / "answers.msgpack").read_bytes()
    (place,) = sorted(folder.glob("checkpoints/[0-9]/place/metadata"))[-1:]
    saved = read(place)
    saved["history"][0][0] = 123.0  # A run that began again would not have it.
    place.write_text(json.dumps(saved))
    command = [sys.executable, "-m", "launch.distill", *surface.DISTILL, f"--output={folder}"]
    with psutil.Popen(command, cwd=release) as process:
        eventually(lambda: (folder / "model.safetensors").exists() or process.poll(), 300)
        process.kill()
    assert (folder / "answers.msgpack").read_bytes() == answers
    history, unbroken = (read(each / "history.json") for each in (folder, release / "distilled"))
    assert history["kl"] == pytest.approx([123, *unbroken["kl"][1:]], rel=1e-3)
    ours, theirs = (
        safetensors.numpy.load_file(each / "model.safetensors")
        for each in (folder, release / "distilled")
    )
    for name, tensor in theirs.items():
        np.testing.assert_allclose(np.float32(ours[name]), np.float32(tensor), 0.02, 2e-3)


def releases_with(name):
    having = [path for path in RELEASES if (path / name).exists()]
    return pytest.mark.parametrize("release", having, indirect=True, ids=lambda path: path.name)


@releases_with("responses.jsonl")
def test_openai_batch_results_resume_and_end_with_the_same_answers(release):
    path = release / "responses.jsonl"
    old = {line["custom_id"]: line for line in map(json.loads, path.read_text().splitlines())}
    kept = next(line for line in path.read_text().splitlines() if '"custom_id":"chat"' in line)
    path.write_text(kept + "\n")
    command = [sys.executable, "-m", "launch.run_batch", *surface.OPENAI_BATCH]
    assert subprocess.run(command, cwd=release).returncode == 1, "one request is bad"
    first, *rest = path.read_text().splitlines()
    new = {line["custom_id"]: line for line in map(json.loads, rest)}
    assert first == kept and new.keys() == old.keys() - {"chat"}
    for name, line in new.items():
        assert broken(shape(old[name]), shape(line)) == [] and line["id"] == old[name]["id"]
    answers = [lines["completion"]["response"]["body"]["choices"][0] for lines in (old, new)]
    assert answers[0]["text"] == answers[1]["text"]


@releases_with("head")
def test_a_heads_folder_gives_its_report_and_is_left_alone(release):
    before = {path: path.read_bytes() for path in (release / "head").iterdir()}
    report = json.loads(surface.run("distill", [*surface.HEAD, "--output=head"], release))
    assert report == read(release / "head/report.json")
    assert {path: path.read_bytes() for path in (release / "head").iterdir()} == before


@pytest.mark.slow
@releases_with("head")
def test_a_trained_head_still_drafts(release):
    options = surface.TINY | {"lookup": False, "draft_model": release / "head", "depth": 2}
    with LLM(**options) as llm:
        token_ids(llm, [f"Count to {n}" for n in range(20)], greedy(12))
        assert llm.stats()["accepted_tokens"] > 0
