import json

import pytest

from nebulajax import ConfigError
from nebulajax.batch import text_file
from nebulajax.batch.prompt_file import PromptFile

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
        ("p.txt", "\n".join(LINES).replace("prompt", "Prompt")),
        ("p.jsonl", "\n".join(json.dumps(entry, indent=2) for entry in ROWS)),
        ("p.jsonl", "\n".join(map(json.dumps, PROMPTS))),
        ("p.json", json.dumps(PROMPTS)),
        ("p.jsonl", json.dumps(ROWS, indent=2)),
        ("p.json", f"[{LINES[0]},\n{LINES[1]}]"),
        ("p.json", json.dumps({"title": "Mine", "prompts": ROWS}, indent=1)),
        ("p.csv", f"id,prompt\n1,{QUOTED}\n\n,\n2,b; c\n"),
        ("p.CSV", f'sep=;\n" PROMPT ";Note\n{QUOTED};x\n"b; c";\n'),
        ("p.csv", f"Prompts,,\nMade today,,\n,,\nid, Prompt,\n1, {QUOTED},\n2,b; c,\n"),
        ("p.txt", f"id\tprompt\n1\t{QUOTED}\nid\tprompt\n2\tb; c\n"),
        ("p.csv", f"My list\nprompt\n{PROMPTS[0]}\nb; c"),
        ("p.csv", f"id|prompt\n1|{PROMPTS[0]}\n2|b; c"),
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(text_file, "_BLOCK", 16)  # So that values lie across blocks.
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
        ("p.txt", "Prompt\na", "may be a header or a prompt"),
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
