"""A chat's detokenizer, against the same rules applied to the whole text."""

import re

import hypothesis
import hypothesis.strategies as st

from nebulajax import SamplingParams
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.text.detokenizer import Detokenizer
from nebulajax.text.tokenizer import Tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PLAIN, _loaded = byte_tokenizer(), byte_tokenizer().loaded
_loaded.add_tokens(TAGS, special_tokens=True)
SPECIAL = Tokenizer(_loaded)


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(st.sampled_from([*TAGS, *TAGS[:2], "\n", "Q", "<", "猫"]), max_size=8).map("".join),
    st.sampled_from([PLAIN, SPECIAL]),
    st.sampled_from(["", "<think>\n"]),
)
def test_stops_skip_the_reasoning_and_tags_survive_as_special_tokens(text, tokenizer, opening):
    params = SamplingParams(stop="Q")
    stream = Detokenizer(tokenizer, tokenizer.encode(f"Hi{opening}", 99), params, is_chat=True)
    tokens = tokenizer.encode(text, 999)
    said = "".join(stream.push(token) for token in tokens if not stream.stopped) + stream.finish()
    found = re.match("" + r"\s*<think>" * (not opening) + "(.*?</think>|.*)", text, re.DOTALL)
    reasoning = found[0] if found else ""
    assert said == reasoning + text[len(reasoning) :].partition("Q")[0]
    assert stream.reasoning_tokens == len(tokenizer.encode(reasoning, 999))
