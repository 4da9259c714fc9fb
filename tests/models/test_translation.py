"""The tables between real tokenizers, and rounding a matrix of 8 bits again."""

import numpy as np
import pytest

from nebulajax.kernels.dequantize import dequantize
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.models.loading.translated_checkpoint import translated
from nebulajax.models.loading.translation import tables_of
from nebulajax.models.quantization.rounding import ROUNDINGS, round_again, round_matrix
from nebulajax.models.spec import MOST_PIECES, PIECES, TARGET_IDS
from tests.support import hf

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_a_draft_reads_a_chat_in_its_own_markup_and_proposes_the_targets_tokens():
    target = open_checkpoint(GRANITE, dummy=True, tokenizer=GRANITE)
    draft = open_checkpoint(hf.SMOL_135M)
    tables = tables_of(translated(draft, target).weights.translation)
    pieces = tables[PIECES].reshape(-1, MOST_PIECES).astype(int)
    ours, theirs = draft.tokenizer.loaded, target.tokenizer.loaded

    text = "def f(x):\n    return '猫' + '🙂'  # 1234"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    prompt = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    read = ours.decode([piece for token in prompt for piece in pieces[token] if piece >= 0])
    assert read == ours.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    answer = ours.encode("It is the end.<|im_end|>")
    assert theirs.decode(tables[TARGET_IDS][answer].astype(int)) == "It is the end.<|end_of_text|>"


@pytest.mark.parametrize("stored", ["int8", "fp8"])
def test_rounding_again_is_rounding_the_dequantized_matrix(stored):
    weights = np.random.default_rng(0).normal(size=(9000, 64)).astype(np.float32)
    matrix = round_matrix(weights, ROUNDINGS[stored])
    expected = round_matrix(np.asarray(dequantize(matrix)), ROUNDINGS["int4"])
    np.testing.assert_equal(tuple(round_again(matrix, ROUNDINGS["int4"])), tuple(expected))
