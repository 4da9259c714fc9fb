import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.kernels import NATIVE, NATIVE_NAMES, kernels_named


@pytest.mark.parametrize("name", ["xla", *NATIVE_NAMES])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8])
@pytest.mark.parametrize(("inner", "columns"), [(576, 1552), (7, 19)])
def test_matches_float64_at_every_row_count(name, dtype, inner, columns):
    kernels, rng = kernels_named(name), np.random.default_rng(0)
    # The scales reach down to float16's subnormals.
    scales = 10.0 ** rng.integers(-6, 2, (columns, 1))
    matrix = (rng.normal(size=(columns, inner)) * scales).astype(dtype)
    if dtype == jnp.int8:
        scales, matrix = np.full_like(scales, 128), rng.integers(-128, 128, matrix.shape, np.int8)
    x = rng.normal(size=(20, inner)).astype(np.float32)
    expected = x.astype(np.float64) @ matrix.astype(np.float64).T
    placed, matmul = kernels.place_matrix(matrix), jax.jit(kernels.matmul)
    for rows in range(21):
        out = np.asarray(matmul(x, placed, np.int32(rows)))[:rows, :columns]
        np.testing.assert_allclose(out / scales.T, expected[:rows] / scales.T, atol=2e-4)

    ids = np.array([0, columns - 1, 17])
    np.testing.assert_array_equal(np.asarray(kernels.embed(placed, ids))[:, :inner], matrix[ids])


def test_a_native_rows_result_does_not_depend_on_its_batch_and_padding_is_zero():
    rng = np.random.default_rng(1)
    placed = NATIVE.place_matrix(rng.normal(size=(320, 128)).astype(jnp.bfloat16))
    x, matmul = rng.normal(size=(14, 128)).astype(np.float32), jax.jit(NATIVE.matmul)
    whole = np.asarray(matmul(x, placed, np.int32(14)))
    for rows in range(14):
        out = np.asarray(matmul(x, placed, np.int32(rows)))
        np.testing.assert_array_equal(out[:rows], whole[:rows])
        assert not out[rows:].any()
