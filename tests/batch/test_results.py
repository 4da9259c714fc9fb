"""`launch.generate` on a file."""

import json
import resource
import subprocess
import sys

import pytest

from nebulajax import ConfigError
from nebulajax.batch import results
from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.models.built_in import byte_tokenizer
from tests.support import engines, hf
from tests.support.launching import launch


def flags(qwen, folder, *more):
    options = engines.SMALL | {"model": qwen, "prompts": folder / "p.csv", "output": folder / "out"}
    fixed = ["--nochat", "--temperature=0", "--max_tokens=6", "--ignore_eos"]
    return [*(f"--{name}={value}" for name, value in options.items()), *fixed, *more]


@pytest.mark.slow
def test_an_interrupted_run_resumes_and_bad_entries_lose_no_other(qwen, tmp_path):
    rows = [f"r{n};Prompt {n}" for n in range(1500)]
    rows[3], rows[5] = "r3;a;b", "r5;" + "x" * 400
    (tmp_path / "p.csv").write_text("\r\n".join(["ID;Prompt", *rows]), encoding="utf-16")
    out, command = (
        tmp_path / "out",
        [sys.executable, "-m", "launch.generate", *flags(qwen, tmp_path)],
    )
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        engines.eventually(lambda: out.exists() and out.stat().st_size > 5000, 200)
        first.kill()
    kept = [line for line in out.read_bytes().splitlines()[:-1] if b'"error"' not in line]
    out.write_bytes(out.read_bytes().rstrip()[:-9])
    assert len(kept) < 1400

    before, refused = out.read_bytes(), launch("generate", *flags(qwen, tmp_path, "--seed=1"))
    assert "another prompt or settings" in refused.stderr and out.read_bytes() == before

    done = launch("generate", *flags(qwen, tmp_path, "--json"))
    report = json.loads(done.stdout)
    assert (done.returncode, report["resumed"], report["failed"]) == (1, len(kept), 2)
    assert (
        "line 5: The entry has too many cells" in done.stderr
        and "line 7: This model's maximum context" in done.stderr
    )
    lines = out.read_bytes().splitlines()
    records = sorted(map(json.loads, lines), key=lambda record: record["index"])
    assert lines[: len(kept)] == kept and [r["index"] for r in records] == list(range(1500))
    for record in (records[0], records[-1]):
        prompt = byte_tokenizer().encode(f"Prompt {record['id'][1:]}", 99)
        assert record["outputs"][0]["token_ids"] == hf.greedy(qwen, prompt, 6, ignore_eos=True)


@pytest.mark.parametrize("content", ["My notes", '{"prompt": "a"}\n'])
def test_an_output_that_holds_something_else_is_left_alone(qwen, tmp_path, content):
    (tmp_path / "p.csv").write_text("prompt\na")
    (tmp_path / "out").write_text(content)
    assert "something else than results" in launch("generate", *flags(qwen, tmp_path)).stderr
    assert (tmp_path / "out").read_text() == content


def test_rows_bring_their_settings_and_a_full_disk_loses_nothing(qwen, tmp_path):
    rows = ["Max Tokens,temperature,response_format,Label,best_of,prompt", "2,,,two,,a"]
    rows += [',1.5,"{""type"": ""json_object""}",json,,b', "many,,,,,c", ",,,,3,d"]
    (tmp_path / "p.csv").write_text("\n".join(rows + [f",,,,,{n}" for n in range(30)]))
    # A limit on this process's files stands in for the disk, once the host store has been made.
    script = (
        "import resource, runpy; from nebulajax.batch import answering\n"
        "busy = answering.keep_busy\n"
        f"limit = lambda: resource.setrlimit({resource.RLIMIT_FSIZE}, (3000, 3000))\n"
        "answering.keep_busy = lambda *given: (limit(), busy(*given))\n"
        "runpy.run_module('launch.generate', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *flags(qwen, tmp_path)]
    full = subprocess.run(command, capture_output=True, text=True)
    assert full.returncode == 1 and "Traceback" not in full.stderr
    assert "out (File too large). The results so far are kept" in full.stderr
    kept = [
        line for line in (tmp_path / "out").read_bytes().split(b"\n")[:-1] if b"outputs" in line
    ]
    report = json.loads(launch("generate", *flags(qwen, tmp_path, "--json")).stdout)
    assert 5 < report["resumed"] == len(kept) == 32 - report["answered"]
    lines = (tmp_path / "out").read_bytes().splitlines()
    short, shaped, bad, lacking, usual, *_ = sorted(
        map(json.loads, lines), key=lambda r: r["index"]
    )
    assert lines[: len(kept)] == kept and len(lines) == 34
    assert [len(each["outputs"][0]["token_ids"]) for each in (short, usual)] == [2, 6]
    assert short["columns"] == {"Label": "two"} and shaped["outputs"][0]["text"].startswith("{")
    assert "max_tokens" in bad["error"] and "best_of is not implemented" in lacking["error"]


def test_a_changed_row_is_refused_but_the_first_releases_result_is_kept(tmp_path, caplog):
    (tmp_path / "p.csv").write_text('prompt,seed\n" a",5')
    stored = {"version": 1, "index": 0, "key": results.key_of(Entry(line=2, prompt="a"), "")}

    def resumed(record):
        (tmp_path / "out").write_text(json.dumps(record) + "\n")
        with results.resume(tmp_path / "out", PromptFile(tmp_path / "p.csv"), 1, "") as (_, done):
            return list(done)

    assert resumed(stored) == [True] and "ignored their rows' settings" in caplog.text
    with pytest.raises(ConfigError, match="another prompt or settings"):
        resumed(stored | {"settings": {}})
