"""Offsets with a SentencePiece tokenizer, which adds a BOS and a space that the text lacks."""

import tokenizers
import transformers

from nebulajax import Delta
from nebulajax.server.text_offsets import OutputOffsets, prompt_offsets
from nebulajax.text.tokenizer import Tokenizer


def sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", "▁the", "▁cat", "▁sat"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1) for piece in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    backend.add_special_tokens(pieces[:3])
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


def test_a_prompts_offsets_point_into_the_text_that_is_echoed():
    tokenizer, text = sentencepiece_tokenizer(), "the cat sat"
    assert tokenizer.encode(text, 9) == [1, 3, 4, 5]
    assert prompt_offsets(tokenizer, text, [1, 3, 4, 5]) == [0, 0, 3, 7]
    assert prompt_offsets(tokenizer, text, [3, 4, 5]) == [0, 3, 7]
    assert tokenizer.decode([1, 3, 4], skip_special_tokens=False) == "<s> the cat"
    assert prompt_offsets(tokenizer, [1, 3, 4], [1, 3, 4]) == [0, 3, 7]


def test_a_special_token_that_the_output_skips_takes_no_room():
    offsets = OutputOffsets(sentencepiece_tokenizer(), [1, 3], 3, skip_special_tokens=True)
    said = {"text": " cat sat", "token_ids": [4, 1, 5, 2], "logprobs": [{}] * 4}
    placed = offsets.advance(Delta(prompt_index=0, index=0, finish_reason="stop", **said))
    assert [token.offset for token in placed] == [3, 7, 7, 11]
