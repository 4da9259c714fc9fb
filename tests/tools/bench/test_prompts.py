import pytest

from nebulajax import ConfigError
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.tools.bench.prompts import draw_prompts, read_prompts


def test_a_bad_row_is_refused_with_its_place(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n\n{"prompt"')
    with pytest.raises(ConfigError, match=r"p.jsonl, line 3 is not JSON"):
        read_prompts(PromptFile(tmp_path / "p.jsonl"))


def test_every_prompt_is_drawn_before_any_repeats():
    drawn = draw_prompts(list("abcde"), 7, seed=1)
    assert sorted(drawn[:5]) == list("abcde") and drawn == draw_prompts(list("abcde"), 7, seed=1)
