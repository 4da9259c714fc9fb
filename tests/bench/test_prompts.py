import pytest

from nebulajax import ConfigError
from nebulajax.bench.prompts import draw_prompts, read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"prompt": "猫?"}\r\n\r\n{"prompt": "b"}', "猫?\r\n\r\nb\r\n"])
def test_text_and_json_lines_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "prompts") == ["猫?", "b"]


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{"prompt": "a"}\n\n{"prompt"', "line 3 is not JSON"),
        ("{}", "line 1 has no"),
        ("", "no prompts"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, text, place):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(ConfigError, match=f"p.jsonl.*{place}"):
        read_prompts(tmp_path / "p.jsonl")


def test_every_prompt_is_drawn_before_any_repeats():
    drawn = draw_prompts(list("abcde"), 7, seed=1)
    assert sorted(drawn[:5]) == list("abcde") and drawn == draw_prompts(list("abcde"), 7, seed=1)
