import csv
import io
import json

import hypothesis
import hypothesis.strategies as st
import pytest

from nebulajax import ConfigError, RequestError, SamplingParams
from nebulajax.batch import json_stream
from nebulajax.batch.doubts import announce_settings
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.batch.row_settings import apply_settings

PROMPTS = ['猫, "or" dog?', "b; c"]
QUOTED = '"猫, ""or"" dog?"'
ROWS = [{"prompt": each} for each in PROMPTS]
LINES = [json.dumps(entry, ensure_ascii=False) for entry in ROWS]


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    file = PromptFile(folder / name, **options)
    file.count()
    return [entry.prompt or entry.messages or (entry.line, entry.error) for entry in file]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\n" + "\n \n".join(PROMPTS)),
        ("p.jsonl", "\n\n".join(LINES) + "\n"),
        ("p.json", "\n".join(LINES)),
        ("p.ndjson", "\n".join(LINES).replace("prompt", "Prompt")),
        ("p.json", "\n".join(json.dumps(entry, indent=2) for entry in ROWS)),
        ("p.jsonl", "\n".join(map(json.dumps, PROMPTS))),
        ("p.json", json.dumps(PROMPTS)),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", f"[{LINES[0]},\n{LINES[1]}]"),
        ("p.json", json.dumps({"title": "Mine", "prompts": ROWS}, indent=1)),
        ("p.csv", f"id,prompt\n1,{QUOTED}\n\n,\n2,b; c\n"),
        ("p.CSV", f'sep=;\n" PROMPT ";Note\n{QUOTED};x\n"b; c";\n'),
        ("p.csv", f"Prompts,,\nMade today,,\n,,\nid, Prompt,\n1, {QUOTED},\n2,b; c,\n"),
        ("p.tsv", f"id\tprompt\n1\t{QUOTED}\nid\tprompt\n2\tb; c\n"),
        ("p.csv", f"My list\nprompt\n{PROMPTS[0]}\nb; c"),
        ("p.csv", f"id|prompt\n1|{PROMPTS[0]}\n2|b; c"),
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(json_stream, "_BLOCK", 16)  # So that values lie across blocks.
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            assert read(tmp_path, name, text.replace("\n", newline).encode(encoding)) == PROMPTS


def test_messages_ids_and_prompts_of_several_lines(tmp_path):
    turns = [{"role": "user", "content": "Hi"}]
    lines = [{"messages": turns}, turns, {"prompt": [1, 2]}, {"prompt": " a\u2028b\n"}]
    text = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    assert read(tmp_path, "p.jsonl", text) == [turns, turns, [1, 2], " a\u2028b\n"]
    assert read(tmp_path, "p.json", json.dumps(turns)) == [turns]
    assert read(tmp_path, "p.csv", 'prompt,id\r\n"a\r\n\r\nb",1\r\n') == ["a\n\nb"]
    assert read(tmp_path, "p.csv", "Text,prompt\na,b", field="text") == ["a"]
    assert read(tmp_path, "p.txt", "[Draft] a\n{b}") == ["[Draft] a", "{b}"]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("p.jsonl", '{"prompt": "a"}\n{"prompt\n{"prompt": "b"}', 2, "not JSON"),
        ("p.jsonl", '{"prompt\n{"prompt": "a"}\n{"prompt": "b"}', 1, "not JSON"),
        ("p.json", '[\n"a",\n{"text": "x"},\n"b"]', 3, "no prompt; --prompt_field"),
        ("p.json", '["a", 12, "b"]', 1, "no text"),
        ("p.csv", "id,prompt\n1,a\n2,x, y\n3,b", 3, "too many cells"),
        ("p.csv", 'id,prompt\n1,a\n2,"x" y\n3,b', 3, "stray quote"),
        ("p.csv", "id,prompt\n1,a\n2,\n3,b", 3, "no prompt"),
        ("p.csv", 'prompt,stop\na,\nx,"[""\\ud83d""]"\nb,', 3, "not valid Unicode"),
        ("p.jsonl", '"a"\n["x", "y"]\n"b"', 2, "--prompt_format=json"),
        ("p.txt", b"a\ncaf\xe9\nb", 2, "--encoding"),
    ],
)
def test_a_bad_entry_is_named_and_loses_no_other(tmp_path, name, content, line, cause):
    entries = read(tmp_path, name, content)
    ((found_line, error),) = [entry for entry in entries if isinstance(entry, tuple)]
    assert found_line == line and cause in error
    assert [entry for entry in entries if isinstance(entry, str)] == ["a", "b"]


def test_another_encoding_can_be_named(tmp_path):
    assert read(tmp_path, "p.txt", b"caf\xe9", encoding="cp1252") == ["café"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", " \n", "it is empty"),
        ("p.txt", "Prompt\na", "line 1 looks like csv; pass --prompt_format"),
        ("p.txt", "My list\nid\tprompt\n1\ta", "line 2 looks like csv"),
        ("p.txt", "\n" + LINES[0], "line 2 looks like json"),
        ("p.jsonl", json.dumps(PROMPTS, indent=1), "line 1 looks like json"),
        (
            "p.json",
            '{"prompt": "Sum", "data": ["a"]}',
            "line 1 has 'prompt' beside the list 'data'",
        ),
        ("p.json", '{"rows": ["a"], "max_tokens": 1}', "has 'max_tokens' beside"),
        ("p.csv", "Hi\nBe polite, prompt, and short\nBye", "no column named prompt"),
        ("p.txt", "猫 or dog?".encode("utf-16-le"), "line 1 is not valid Unicode; pass --encoding"),
        ("p.csv", "a,b\nc,d", "no column named prompt; name one with --prompt_field"),
        ("p.csv", "prompt,Prompt\na,b", "two columns named prompt"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "quote on line 2 is never closed"),
        ("p.json", '[\n"a",\n"b\n]', "line 3 is not JSON"),
        ("p.jsonl", '{"text": "a"}\n{"text": "b"}', "line 1 has no prompt; --prompt_field"),
        ("p.csv", b"PK\x03\x04", "no text file"),
    ],
)
def test_a_file_that_is_ambiguous_or_broken_is_refused_with_the_cause(
    tmp_path, name, content, cause
):
    with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


POLITE = "Write a reply that is polite, prompt, and short"
COMPARE = "Compare emails, messages, and letters"


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.txt", f"a\nb\n{POLITE}\nc\nd", ["a", "b", POLITE, "c", "d"]),
        ("p.txt", f"{COMPARE}\na", [COMPARE, "a"]),
        ("p.csv", f"prompt\n{COMPARE}\n{POLITE}", [COMPARE, POLITE]),
        ("p.csv", f"prompts\n{COMPARE}\n{POLITE}", [COMPARE, POLITE]),
        ("p.jsonl", '{"prompt": "Summarise", "data": ["good", "bad"]}', ["Summarise"]),
        ("p.csv", 'Title\nid,prompt,"Notes, if any"\n1,a,x', ["a"]),
        ("p.csv", "\nid; prompt; expected answer\n1; a; x", ["a"]),
        ("p.csv", "My questions\nitem id, prompt\n1, a", ["a"]),
        (
            "p.csv",
            'messages,kind\n"[{""role"":1,""content"":2}]",prompt',
            [[{"role": 1, "content": 2}]],
        ),
        ("p.jsonl", "[5, 6, 7]", [[5, 6, 7]]),
        ("p.json", "[5, 6, 7]", [[5, 6, 7]]),
        ("p.txt", "Say\0this\nNext", ["Say\0this", "Next"]),
        ("p.csv", 'id,prompt\n1," a "\n2, b ', [" a ", "b"]),
    ],
)
def test_a_prompt_is_never_taken_for_something_else(tmp_path, name, text, prompts):
    assert read(tmp_path, name, text) == prompts


CELLS = st.text('ab "\n,;猫', max_size=6)


@hypothesis.given(
    st.lists(st.tuples(CELLS.filter(str.strip), CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([None, 1]),
)
def test_what_the_standard_library_writes_is_read_back(tmp_path_factory, rows, separator, indent):
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=separator, quoting=csv.QUOTE_ALL).writerows(
        [("prompt", "Note"), *rows]
    )
    records = [{"prompt": prompt} | ({"Note": note} if note else {}) for prompt, note in rows]
    for name, text in [("p.csv", table.getvalue()), ("p.json", json.dumps(records, indent=indent))]:
        (folder / name).write_bytes(text.encode())
        assert [
            {"prompt": e.prompt} | e.columns for e in PromptFile(folder / name, name[2:])
        ] == records


SCRAPS = [*'[]{}",:\n\r\t\0 1', "prompt", '"prompt"', '"data"', "id", "\xff", '{"role":"content"}']


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(st.sampled_from(SCRAPS)), st.sampled_from(["txt", "json", "jsonl", "csv"])
)
def test_any_bytes_give_entries_or_a_refusal(tmp_path_factory, scraps, suffix):
    (path := tmp_path_factory.getbasetemp() / f"f.{suffix}").write_bytes(
        "".join(scraps).encode("latin-1")
    )
    try:
        entries = list(PromptFile(path))
    except ConfigError as error:
        assert str(path) in str(error)
    else:
        assert all(bool(each.prompt or each.messages) != bool(each.error) for each in entries)


@pytest.mark.parametrize(
    "title", ["Prompt,,", "prompt", ",Prompt,\n,,", "PROMPT,,\nAuthor,Ann,2024"]
)
@pytest.mark.parametrize("last", ["label", "Correct?", "2024"])
def test_a_title_that_is_named_like_the_column_is_skipped(tmp_path, title, last):
    assert read(tmp_path, "p.csv", f"{title}\nid,prompt,{last}\n1,Hi,a\n2,Bye,b") == ["Hi", "Bye"]


def test_a_cell_that_says_prompt_is_no_header(tmp_path):
    assert read(tmp_path, "p.csv", "prompt,kind\nHi,prompt\nBye,b") == ["Hi", "Bye"]
    assert read(tmp_path, "p.csv", "prompt\nHi\nprompt, or not?") == ["Hi", "prompt, or not?"]
    prompts = ["My file:\nid,prompt,label\n1,a,b\nWhy?", "Define: token,prompt,context", "Yo"]
    assert read(tmp_path, "p.csv", 'prompt\n"{}"\n{}\n{}'.format(*prompts)) == prompts


@pytest.mark.parametrize(
    ("name", "text", "doubt"),
    [
        ("p.csv", "Prompt,v2,\nid,prompt,label\n1,Hi,a", "lines 1 and 2 both look like its header"),
        ("p.json", '{"system": "Be brief", "prompts": ["Hi"]}', "'system' beside the list"),
        ("p.json", '{"prompts": ["Hi"], "Instructions": "Be brief"}', "'Instructions' beside"),
        ("p.tsv", 'id\tprompt\na\t"Hi\nb\tSo\nc\tIt is 12"\nd\tBye', "line 2 joins 3 lines"),
        ("p.csv", 'id,prompt\n1,"Hi\n2,So\n3,It is 12"\n4,Bye', "line 2 joins 3 lines"),
    ],
)
def test_a_file_that_reads_two_ways_is_refused_with_the_doubt(tmp_path, name, text, doubt):
    with pytest.raises(ConfigError, match=doubt):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("text", "is_in_doubt"),
    [
        ("n,prompt\n1,a\n2,b", True),
        ("N,prompt\n7,a\n3,b\n5,c", True),
        ("prompt,n\na,0\nb,1\nc,2", True),
        ("prompt,n\na,1\nb,2\nc,2\nd,3\ne,\nf,4", True),
        ("prompt,n\na,1\nb,2\nc,3\nd,1\ne,2\nf,3", True),
        ("prompt,n\na,2\nb,2\nc,3", False),
        ("n,prompt\n2,a\n,b\n3,c", False),
    ],
)
def test_row_numbers_headed_n_are_not_taken_for_samples(tmp_path, caplog, text, is_in_doubt):
    (tmp_path / "p.csv").write_text(text)
    file = PromptFile(tmp_path / "p.csv")
    if is_in_doubt:
        with pytest.raises(ConfigError, match="looks like row numbers"):
            announce_settings(file, are_confirmed=False)
    announce_settings(file, are_confirmed=is_in_doubt)
    assert "Taken as each row's settings: n." in caplog.text


def test_numbers_are_read_as_spreadsheets_write_them(tmp_path):
    (tmp_path / "p.csv").write_text("prompt;temperature;top_p;max_tokens\na;0,7;.5;8,0\nb;;;1.000")
    first, second = PromptFile(tmp_path / "p.csv")
    params, _ = apply_settings(first.settings, SamplingParams())
    assert (params.temperature, params.top_p, params.max_tokens) == (0.7, 0.5, 8)
    with pytest.raises(RequestError, match="may be thousands or not"):
        apply_settings(second.settings, SamplingParams())


def test_an_overlong_cell_is_called_that(tmp_path, monkeypatch):
    monkeypatch.setattr("nebulajax.batch.table.MAX_ENTRY_CHARACTERS", 70_000)
    found = read(tmp_path, "p.csv", f'id,prompt\n1,{"a" * 80_000}\n2,"{"b" * 80_000}"\n3,Hi')
    csv.field_size_limit(json_stream.MAX_ENTRY_CHARACTERS)
    assert found == [*((line, "has a cell of over 70,000 characters") for line in (2, 3)), "Hi"]
