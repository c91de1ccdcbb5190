"""The linear layer's own derivative against JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from hybrid_jax import layers


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_both_modes_of_differentiation_equal_those_of_a_plain_product(shape):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype(np.float32) for s in ((2, 5, shape[0]), shape))
    layer = nnx.eval_shape(lambda: layers.linear(*shape, dtype="float32", rngs=nnx.Rngs(0)))

    def derivatives(function):
        def both(*inputs):
            y, pullback = jax.vjp(function, *inputs)
            return y, jax.jvp(function, inputs, jax.tree.map(jnp.cos, inputs))[1], *pullback(y)

        return jax.jit(both)(x, kernel)

    actual = derivatives(lambda x, kernel: jax.tree.map(lambda _: kernel, layer)(x))
    expected = derivatives(lambda x, kernel: jnp.dot(x, kernel, precision="highest"))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)


def test_dropout_keeps_the_mean_and_masks_each_row_by_its_own_key():
    x, keys = np.ones((3, 4000), np.float32), jax.random.split(jax.random.key(0), 3)
    y = np.asarray(layers.dropout(x, 0.2, keys))
    assert set(np.unique(y)) == {0, 1.25}
    np.testing.assert_allclose(y.mean(axis=1), 1, atol=0.03)
    assert (y[0] != y[1]).any()
    np.testing.assert_array_equal(layers.dropout(x[2:], 0.2, keys[2:]), y[2:])
    np.testing.assert_array_equal(layers.dropout(x, 0.2, jax.random.key(0)), y)
