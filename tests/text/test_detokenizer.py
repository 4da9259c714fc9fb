import functools

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nebulajax import SamplingParams
from nebulajax.models.loading.built_in import byte_tokenizer
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.text.detokenizer import Detokenizer
from nebulajax.text.tokenizer import Tokenizer
from tests.support import hf


@functools.cache
def tokenizer_named(name):
    if name != "sentencepiece":
        return open_checkpoint(name).tokenizer
    # As Llama 2's: a mark for spaces, dropped at the start, and bytes for what has no token.
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True
    )
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


def pieces_of(tokenizer, prompt, tokens, stops=()):
    stream, pieces = Detokenizer(tokenizer, prompt, SamplingParams(stop=stops)), []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.finish()]


@pytest.mark.parametrize("name", ["random:tiny", hf.SMOL_135M, "sentencepiece"])
@given(
    prompt=st.sampled_from(["a", "猫猫猫🙂", "b 🙂猫"]), text=st.text("ab 猫語🙂é\n", max_size=60)
)
def test_characters_split_across_tokens_come_out_whole(name, prompt, text):
    tokenizer = tokenizer_named(name)
    pieces = pieces_of(tokenizer, tokenizer.encode(prompt, 999), tokenizer.encode(text, 999))
    assert "".join(pieces) == text and pieces[-1] == ""


@given(tokens=st.lists(st.integers(0, 266), max_size=80))
def test_any_tokens_give_the_tokenizers_own_text(tokens):
    tokenizer = byte_tokenizer()
    assert "".join(pieces_of(tokenizer, [65], tokens)) == tokenizer.decode(tokens)


@given(
    text=st.text("ab猫", max_size=30),
    stops=st.lists(st.text("ab猫", min_size=1, max_size=4), max_size=3),
)
def test_the_text_ends_before_the_first_stop_to_be_completed(text, stops):
    tokenizer = byte_tokenizer()
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    expected = text[: min(ends)[1]] if ends else text
    assert "".join(pieces_of(tokenizer, [65], tokenizer.encode(text, 999), stops)) == expected


def test_a_possible_stop_is_held_back_only_while_it_is_possible():
    tokenizer = byte_tokenizer()
    pieces = pieces_of(tokenizer, [65], tokenizer.encode("xENxE", 99), ["END"])
    assert pieces == ["x", "", "", "ENx", "", "E"]


@given(tokens=st.lists(st.sampled_from([0xE7, 0x8C, 0xAB, 0xFF, 256, 257, 259]), max_size=30))
def test_with_byte_fallback_stray_bytes_lose_no_whole_piece(tokens):
    tokenizer = tokenizer_named("sentencepiece")
    text = "".join(pieces_of(tokenizer, [258], tokens))
    expected = "".join({256: " ", 257: "a", 259: " a"}.get(token, "") for token in tokens)
    assert text.replace("\ufffd", "").replace("猫", "") == expected
