"""Templates over a file's columns, and results as a table."""

import csv
import json
import signal
import subprocess
import sys

import pytest

from nebulajax import ConfigError
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.batch.prompt_template import PromptTemplate
from nebulajax.batch.table_output import TableOutput, as_text
from tests.support import engines
from tests.support.launching import launch


def prompts_in(tmp_path, name, content, template):
    (tmp_path / name).write_text(content, encoding="utf-8")
    return PromptFile(tmp_path / name, template=PromptTemplate(template))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'Reviews of May\n\nReview Text;Temperature;note\n"a {note}";21;\n'),
        ("p.jsonl", '{"review text": "a {note}", "temperature": 21, "note": null}'),
    ],
)
def test_a_template_takes_columns_and_leaves_other_braces(tmp_path, name, content):
    template = '{Review text} at {{ temperature }}{note}, as {"a": {"b": 1}} {} \\{c}'
    (entry,) = prompts_in(tmp_path, name, content, template)
    assert entry.prompt == 'a {note} at 21, as {"a": {"b": 1}} {} {c}' and not entry.settings


def test_a_line_of_text_fills_a_template_too(tmp_path):
    file = prompts_in(tmp_path, "p.txt", "Good.\nBad.\n", "Classify: {text}")
    assert [entry.prompt for entry in file] == ["Classify: Good.", "Classify: Bad."]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{text} {titel}", "has no titel, which --template names; it has text, title"),
        ("{txt}", "no column named txt"),
        ("Classify: text", "names no column"),
        ("{title}", "has nothing in title"),
    ],
)
def test_a_template_that_does_not_fit_is_refused_before_any_work(tmp_path, template, said):
    with pytest.raises(ConfigError, match=said):
        prompts_in(tmp_path, "p.csv", "text,title\na,\n", template).count()


def test_no_cell_can_become_a_formula_and_numbers_stay_numbers():
    for cell in (
        "=1+1",
        "+A1",
        "-2+3",
        "@SUM(A1)",
        "\tx",
        "\rx",
        " \n=x",
        "＝1",
        "-1+cmd|' /c'!A0",
    ):
        assert as_text(cell) == f"'{cell}"
    for cell in ("-5", "+1,5", "-1.2e-3", "-3%", "a=b", "", "'=1"):
        assert as_text(cell) == cell


def test_a_table_has_the_inputs_rows_in_order_whenever_they_were_answered(tmp_path):
    file = prompts_in(tmp_path, "p.csv", 'text;;Answer\n"a\nb";=1;007\nc;;\nd;e;f;g\n', "{text}")
    table = TableOutput(tmp_path / "out.csv", file)
    thought = {"text": "<think>Hm</think> é", "reasoning": "Hm", "answer": " é"}
    records = [
        {"index": 2, "line": 5, "error": "Too many."},
        {"index": 1, "outputs": [{"text": "=2", "finish_reason": "length"}]},
        {"index": 0, "outputs": [thought | {"finish_reason": "stop"}]},
    ]
    table.results_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    table.write()
    with table.path.open(encoding="utf-8-sig", newline="") as written:
        assert list(csv.reader(written, delimiter=";")) == [
            ["text", "", "Answer", "model_answer", "finish_reason", "reasoning", "error"],
            ["a\nb", "'=1", "007", "é", "stop", "Hm", ""],
            ["c", "", "", "'=2", "length", "", ""],
            ["", "", "", "", "", "", "Line 5: Too many."],
        ]


def test_a_table_of_the_users_is_left_alone_and_a_releases_results_move_beside_it(tmp_path):
    file = prompts_in(tmp_path, "p.csv", "text\na\n", "{text}")
    for path in (tmp_path / "mine.csv", file.path):
        path.write_text("text\na\n")
        with pytest.raises(ConfigError, match="choose another --output"):
            TableOutput(path, file)
    (tmp_path / "old.csv").write_text('{"version":1}\n')
    assert TableOutput(tmp_path / "old.csv", file).results_path.read_text() == '{"version":1}\n'


@pytest.mark.slow
def test_a_stopped_run_says_how_to_resume_and_an_edited_table_is_never_lost(qwen, tmp_path):
    source, table = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("id,text\n" + "".join(f"{n},Row {n}\n" for n in range(1200)))
    options = engines.SMALL | {"model": qwen, "prompts": source, "output": table, "system": "S"}
    options |= {"template": "Is {text} odd?", "choices": "yes,no", "temperature": 1}
    flags = [f"--{name}={value}" for name, value in options.items()]
    stored = tmp_path / "out.csv.jsonl"
    command = [sys.executable, "-m", "launch.generate", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        engines.eventually(lambda: stored.exists() and stored.stat().st_size, 200)
        first.send_signal(signal.SIGINT)
        said = first.stderr.read()
    kept = len(stored.read_text().splitlines())
    assert f"Stopped with {kept} of 1200 results" in said and "same command" in said
    assert first.returncode == 130 and not table.exists()

    assert "with system=" in launch("generate", *flags, "--system=T").stderr
    assert f"Kept {kept} of 1200" in launch("generate", *flags).stderr
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    assert [row["text"] for row in rows] == [f"Row {n}" for n in range(1200)]
    assert {row["answer"] for row in rows} == {"yes", "no"}

    table.write_text("Edited")
    assert "already has all" in launch("generate", *flags).stderr
    source.write_text(source.read_text() + "1200,One more\n")
    assert launch("generate", *flags).returncode == 0
    assert (tmp_path / "out.1.csv").read_text() == "Edited" and "One more" in table.read_text()


def test_the_likeliest_choice_is_taken_unless_a_temperature_is_given(qwen):
    options = engines.SMALL | {"model": qwen, "prompt": "Hi", "choices": "a,b,c,d,e,f", "n": 16}
    flags = [f"--{name}={value}" for name, value in options.items()]

    def answers(*more):
        (result,) = json.loads(launch("generate", *flags, "--json", *more).stdout)["results"]
        return {output["text"] for output in result["outputs"]}

    assert len(answers()) == 1 < len(answers("--temperature=2", "--seed=0"))
