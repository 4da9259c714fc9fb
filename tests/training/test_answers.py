"""A prompt's variants keep its template and its start."""

import asyncio

import pytest
import transformers

from nebulajax.models.loading.built_in import EOS_TOKEN_ID
from nebulajax.training.answers import rewritten_span, vary
from tests.support import engines, hf


@pytest.mark.parametrize("words", [12, 400])
def test_only_the_end_of_the_last_users_text_is_rewritten(words):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf.SMOL_135M)
    turns = [("user", "First."), ("assistant", "Second."), ("user", "Say" + " hello" * words)]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text)
    span = rewritten_span(prompt, {tokenizer.eos_token_id})
    assert tokenizer.decode(prompt[span.start : span.stop]) == " hello" * len(span)
    assert tokenizer.decode(prompt[span.stop :]) == "<|im_end|>\n<|im_start|>assistant\n"
    assert min(words // 2, 48) <= len(span) <= 48


@pytest.mark.slow
def test_variants_differ_follow_their_seed_and_fit():
    ends, text = {EOS_TOKEN_ID}, engines.random_prompt(30)
    prompt = [*text, EOS_TOKEN_ID, 7, 8]
    with engines.start("random:tiny", depth=0) as llm:
        first, again, other = (asyncio.run(vary(llm, prompt, ends, 40, s)) for s in (1, 1, 2))
        assert asyncio.run(vary(llm, text, ends, 40, 1)) == text
    assert first == again and len({tuple(each) for each in (prompt, first, other)}) == 3
    for variant in (first, other):
        assert (variant[:10], variant[-3:]) == (prompt[:10], prompt[-3:])
        assert len(variant) <= 40 and variant.count(EOS_TOKEN_ID) == 1
