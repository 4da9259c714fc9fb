"""Quantizing at load time, against PyTorch's and llama.cpp's own rounding."""

import gguf
import numpy as np
import pytest
import torch

from nebulajax.models.quantization.quantized import Quantized, split_inputs
from nebulajax.models.quantization.rounding import ROUNDINGS, round_matrix
from tests.support.parity import widened

MATRIX = np.random.default_rng(0).standard_t(5, (700, 384)).astype(np.float32)
MATRIX[3], MATRIX[4] = 0, 0.5


@pytest.mark.parametrize(("name", "top"), [("int8", 127), ("fp8", 448)])
def test_each_row_is_rounded_as_pytorch_would(name, top):
    scales = torch.tensor(abs(MATRIX).max(axis=1, keepdims=True) / top).clamp(1e-30)
    scaled = torch.tensor(MATRIX) / scales
    codes = scaled.round() if name == "int8" else scaled.to(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(widened(round_matrix(MATRIX, ROUNDINGS[name])), codes * scales)


def test_int4_is_closer_than_q4_1_which_is_as_large():
    kind, ours = gguf.GGMLQuantizationType.Q4_1, round_matrix(MATRIX, ROUNDINGS["int4"])
    theirs = gguf.quants.quantize(MATRIX, kind)
    assert sum(each.nbytes for each in ours if each is not None) == theirs.nbytes
    errors = [(each - MATRIX).std() for each in (widened(ours), gguf.dequantize(theirs, kind))]
    assert errors[0] < errors[1]
    np.testing.assert_array_equal(widened(ours)[3:5], MATRIX[3:5])


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("spans", [1, 3, 12])
def test_a_matrix_splits_among_devices_even_within_a_span(count, spans):
    codes = round_matrix(MATRIX, ROUNDINGS["int4"]).codes
    whole = Quantized(codes, MATRIX[:, :spans], np.arange(700 * 12).astype("i1").reshape(700, 12))
    parts = [widened(each) for each in split_inputs(whole, count)]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), widened(whole))
