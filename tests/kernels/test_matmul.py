import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nebulajax.models.loading.formats.gguf.blocks import type_of
from nebulajax.models.quantization.codebooks import LEVELS, Codebook
from nebulajax.models.quantization.quantized import FLOAT8, Scheme, pack_codes
from tests.support import gguf_files
from tests.support.kernels import NATIVE_NAMES, NATIVE_WIDTHS, kernels_named

ROWS = 35  # Three of the largest tiles.
SCHEMES = {
    "2": Scheme(bits=2, span=64),
    "2, fine": Scheme(bits=2, span=256, offset_dtype="float16", is_fine=True),
    "3, fine": Scheme(bits=3, span=256, is_fine=True),
    "4": Scheme(bits=4),
    "levels": Scheme(bits=4, span=256, is_fine=True, codebook=Codebook.IQ4),
    "small levels": Scheme(bits=4, scale_dtype="bfloat16", codebook=Codebook.FP4),
    "4, offsets": Scheme(bits=4, span=128, scale_dtype="bfloat16", offset_dtype="float32"),
    "4, fine": Scheme(bits=4, span=256, offset_dtype="float16", is_fine=True),
    "5": Scheme(bits=5),
    "5, fine": Scheme(bits=5, span=256, offset_dtype="float16", is_fine=True),
    "6, fine": Scheme(bits=6, span=256, is_fine=True),
    "8": Scheme(bits=8, span=96),
    "8, by row": Scheme(bits=8, span=0, scale_dtype="float32"),
    "fp8": Scheme(bits=8, is_float=True, span=128, scale_dtype="float32"),
}
GRID_TYPES = ["IQ3_XXS", "IQ2_S", "IQ1_S"]  # Between them they have every kind of field.


def random_matrix(scheme, rng, shape=(75, 768)):
    """The matrix, and the weights that it stands for. Two rows have only the extreme codes."""

    def draw(size, dtype):
        values = rng.integers(-64, 64, size)
        return (values if "int8" in dtype else values / 512).astype(dtype)

    def factor(coarse, fine):
        if fine is not None and fine.dtype == np.uint8:
            fine = np.stack([fine % 16, fine // 16], axis=2).reshape(len(fine), -1)
        own = [
            e.astype(float).repeat(shape[1] // e.shape[1], 1)
            for e in (coarse, fine)
            if e is not None
        ]
        return np.prod(own, axis=0) if own else 0

    matrix, codes = (
        scheme.outline(shape, draw),
        rng.integers(2**scheme.bits, size=shape, dtype="u1"),
    )
    codes[0], codes[1] = 0, 2**scheme.bits - 1
    values = codes - (0.0 if scheme.offset_dtype else 2.0 ** (scheme.bits - 1))
    if scheme.codebook:
        values = np.array(LEVELS[scheme.codebook], float)[codes]
    if scheme.is_float:
        codes = np.where(codes & 127 == 127, codes - 1, codes).view(FLOAT8)
        values = codes.astype(float)
    weights = values * factor(*matrix[1:3]) - factor(*matrix[3:5])
    return matrix._replace(codes=pack_codes(codes, scheme.bits)), weights


def matrix_named(name, rng, shape=(75, 768)):
    """Of one of `SCHEMES`, or of a GGUF type, whose weights the `gguf` package gives."""
    if name in SCHEMES:
        return random_matrix(SCHEMES[name], rng, shape)
    kind = gguf_files.Type[name]
    blocks, stored_type = gguf_files.stored(rng.normal(size=shape), kind), type_of(kind)
    matrix = stored_type.kind.outline(shape, np.empty)
    matrix.set_rows(0, stored_type.read(blocks.reshape(-1, stored_type.block_bytes)))
    return matrix, gguf.quants.dequantize(blocks, kind).astype(float)


def assert_product(kernels, matrix, weights, x, seen):
    """`seen` is `x` as the kernel should round it. A row must not depend on its batch."""
    placed, matmul, outputs = kernels.place_matrix(matrix), jax.jit(kernels.matmul), len(weights)
    shapes = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), (placed, matrix)
    )
    assert kernels.placed_shape(shapes[1]) == shapes[0]
    whole = np.asarray(matmul(x, placed, np.int32(ROWS)))[:, :outputs]
    assert (abs(whole - seen @ weights.T) <= 1e-6 * (abs(seen) @ abs(weights).T) + 1e-30).all()
    for rows in range(ROWS) if hasattr(kernels, "library") else ():
        out = np.asarray(matmul(x, placed, np.int32(rows)))[:, :outputs]
        np.testing.assert_array_equal(out[:rows], whole[:rows])
        assert not out[rows:].any()

    ids = np.array([0, outputs - 1, 17])
    rows = np.asarray(jax.jit(kernels.embed)(placed, ids), float)[:, : x.shape[1]]
    np.testing.assert_allclose(rows, weights[ids], rtol=1e-7)
    x = x.copy()
    x[1, 5] = np.nan
    is_nan = np.isnan(matmul(x, placed, np.int32(ROWS)))[:, :outputs]
    assert is_nan[1].all() and is_nan.sum() == outputs


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("shape", [(1552, 576), (19, 7)])
def test_floats_match_float64(name, dtype, shape):
    rng = np.random.default_rng(0)
    # The scales reach down to float16's subnormals.
    matrix = (rng.normal(size=shape) * 10.0 ** rng.integers(-6, 2, (shape[0], 1))).astype(dtype)
    x = rng.normal(size=(ROWS, shape[1])).astype(np.float32)
    assert_product(kernels_named(name), matrix, matrix.astype(float), x, x.astype(float))


@pytest.mark.parametrize("name", NATIVE_NAMES)
def test_bfloat16_dots_round_the_inputs_and_nothing_else(name):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(210, 200)).astype(jnp.bfloat16)
    x = rng.normal(size=(ROWS, 200)).astype(np.float32)
    seen = x.astype(jnp.bfloat16) if name == "amx" or name.endswith("bf16") else x
    assert_product(kernels_named(name, False), matrix, matrix.astype(float), x, seen.astype(float))


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS])
@pytest.mark.parametrize("scheme", [*SCHEMES, *GRID_TYPES])
def test_quantized_matrices_match_float64(name, scheme):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(ROWS, 768)).astype(np.float32)
    assert_product(kernels_named(name), *matrix_named(scheme, rng), x, x.astype(float))


@pytest.mark.parametrize("name", NATIVE_NAMES)
@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "fp8"] + ["IQ2_XS"])
def test_byte_dots_round_each_group_of_inputs_and_nothing_else(name, scheme):
    rng = np.random.default_rng(2)
    codes = rng.integers(-126, 127, (ROWS, 24, 32)).astype(float)
    x = codes + rng.uniform(-0.45, 0.45, codes.shape)
    for each in (x, codes):
        each[:, :, 7], each[2], each[3], each[4] = -127, 127, -127, 0
    scales = 10.0 ** rng.uniform(-3, 0, (ROWS, 24, 1))
    x, seen = ((each * scales).reshape(ROWS, -1) for each in (x, codes))
    matrix, weights = matrix_named(scheme, rng)
    assert_product(kernels_named(name, False), matrix, weights, x.astype(np.float32), seen)


@pytest.mark.parametrize("name", ["xla", *NATIVE_WIDTHS[:1]])
@pytest.mark.parametrize("scheme", ["2, fine", "6, fine", "4, offsets", "fp8", "levels", "IQ3_S"])
def test_a_token_meets_the_matrices_that_it_chose_and_no_other_is_read(name, scheme):
    rng, kernels = np.random.default_rng(0), kernels_named(name)
    matrices, weights = zip(*(matrix_named(scheme, rng) for _ in range(4)), strict=True)
    matrices[2].scales[:] = np.nan
    chosen, x = rng.choice(np.int32([0, 1, 3]), (100, 2)), rng.normal(size=(100, 768)).astype("f")
    chosen[-1] = 2  # It is padding.
    out = jax.jit(kernels.routed)(x, kernels.place_stack(matrices), chosen, np.int32(99))
    expected = np.einsum("ti,tkoi->tko", x[:99], np.stack(weights)[chosen[:99]])
    error = out[:198, :75] - expected.reshape(-1, 75)
    assert abs(error).max() < 1e-5 * abs(expected).max() and not out[198:].any()
