"""`launch.generate` on a file."""

import json
import resource
import shutil
import subprocess
import sys

import pytest

from nebulajax import ConfigError
from nebulajax.batch import results
from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.batch.run_settings import RunSettings
from nebulajax.config import Config
from nebulajax.models.loading.built_in import byte_tokenizer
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
    assert "with seed=None, not 1" in refused.stderr and out.read_bytes() == before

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
        f"limit = lambda: resource.setrlimit({resource.RLIMIT_FSIZE}, (6000, 6000))\n"
        "answering.keep_busy = lambda *given: (limit(), busy(*given))\n"
        "runpy.run_module('launch.generate', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *flags(qwen, tmp_path)]
    full = subprocess.run(command, capture_output=True, text=True)
    assert full.returncode == 1 and "Traceback" not in full.stderr
    assert "out (File too large). The results so far are kept" in full.stderr
    assert "settings: max_tokens, temperature, response_format, best_of." in full.stderr
    kept = [
        line for line in (tmp_path / "out").read_bytes().split(b"\n")[:-1] if b"outputs" in line
    ]
    report = json.loads(launch("generate", *flags(qwen, tmp_path, "--json")).stdout)
    assert 5 < report["resumed"] == len(kept) == 32 - report["answered"]
    finished = (tmp_path / "out").read_bytes()
    refused = launch("generate", *flags(qwen, tmp_path, "--load_format=dummy"))
    assert refused.returncode == 1 and "load_format=auto, not dummy" in refused.stderr
    assert (tmp_path / "out").read_bytes() == finished
    lines = finished.splitlines()
    short, shaped, bad, lacking, usual, *_ = sorted(
        map(json.loads, lines), key=lambda r: r["index"]
    )
    assert lines[: len(kept)] == kept and len(lines) == 34
    assert [len(each["outputs"][0]["token_ids"]) for each in (short, usual)] == [2, 6]
    assert short["columns"] == {"Label": "two"} and shaped["outputs"][0]["text"].startswith("{")
    assert "max_tokens" in bad["error"] and "best_of is not implemented" in lacking["error"]


def test_a_changed_row_is_refused_but_one_that_a_release_misread_is_answered_again(
    tmp_path, caplog
):
    (tmp_path / "p.csv").write_text('prompt,seed\n" a",5')
    stored = {"version": 1, "index": 0, "key": results.key_of(Entry(line=2, prompt="a"), "")}

    run = RunSettings(Config(model="random:tiny"))

    def resumed(record):
        (tmp_path / "out").write_text(json.dumps(record) + "\n")
        with results.resume(tmp_path / "out", PromptFile(tmp_path / "p.csv"), 1, "", run) as (
            _,
            done,
        ):
            return list(done)

    assert resumed(stored) == [False] and "ignored their rows' settings" in caplog.text
    assert json.loads((tmp_path / "out.outdated").read_text()) == stored
    assert not (tmp_path / "out").read_text()
    with pytest.raises(ConfigError, match="another prompt or settings"):
        resumed(stored | {"settings": {}})


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("load_format", "dummy"),
        ("dtype", "float32"),
        ("quantization", "int8"),
        ("kv_cache_dtype", "fp8"),
        ("hf_overrides", {"rms_norm_eps": 0.1}),
        ("chat_template", "{{ messages[0].content }}"),
        ("default_chat_template_kwargs", {"a": 1}),
        ("override_generation_config", {"top_k": 3}),
        ("seed", 1),
        ("model", "random:tiny"),
    ],
)
def test_whatever_changes_an_answer_is_named(qwen, option, value):
    stored = RunSettings(Config(model=str(qwen))).to_record(filled_the_context=False)
    changed = RunSettings(Config(**{"model": str(qwen), option: value}))
    assert option.removeprefix("override_") in changed.difference_from(
        json.loads(json.dumps(stored))
    )


def test_new_weights_under_the_old_name_count_and_what_changes_no_answer_does_not(qwen, tmp_path):
    folder = str(shutil.copytree(qwen, tmp_path / "model"))
    run = RunSettings(Config(model=folder, max_model_len=64))
    short, full = (run.to_record(filled_the_context=filled) for filled in (False, True))
    faster = RunSettings(Config(model=str(qwen), draft_model=folder, depth=2, max_model_len=99))
    assert faster.difference_from(short) is None
    assert "max_model_len=64, not 99" in faster.difference_from(full)
    hf.save(hf.random_model("qwen3", seed=1), folder)
    assert "other weights" in RunSettings(Config(model=folder)).difference_from(short)


def test_a_system_column_is_each_rows_system_prompt_and_cut_answers_are_counted(qwen, tmp_path):
    (tmp_path / "p.csv").write_text("System Prompt;prompt\nBe brief;Hi")
    options = [f"--{name}={value}" for name, value in engines.SMALL.items()]
    files = [f"--model={qwen}", f"--prompts={tmp_path / 'p.csv'}", "--output=/dev/stdout"]
    done = launch("generate", *options, *files, "--max_tokens=4", "--temperature=0")
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    expected = hf.greedy(qwen, byte_tokenizer().encode_chat(turns, {}, 99), 4)
    assert json.loads(done.stdout)["outputs"][0]["token_ids"] == expected
    assert "An answer was cut off by --max_tokens=4" in done.stderr
