"""What the TensorFlow backend relies on, and that it leaves TensorFlow as it was."""

import keras
import numpy as np
import pytest

from keras_cg.backend import backend
from objective_cases import draw_normal

if keras.backend.backend() != "tensorflow":
    pytest.skip("about TensorFlow itself", allow_module_level=True)

import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_resizing_gets_its_second_derivative_from_the_registry(method):
    def resize(images):
        return [tf.image.resize(images, (5, 4), method)], None

    x, v = (tf.constant(draw_normal(1, 3, 3, 2, seed=seed)) for seed in (0, 1))
    _, (tangent,), _ = backend.linearize(resize, [x], [v], forward=False)
    np.testing.assert_allclose(tangent, resize(v)[0][0], atol=1e-5)


def test_the_registry_is_restored_even_after_an_error():
    @tf.custom_gradient
    def apply_opaque_operation(x):
        return x, lambda u: tf.numpy_function(lambda u: u, [u], x.dtype)

    before, x = dict(_gradient_registry._registry), tf.ones(2)
    traced = tf.function(
        lambda: backend.linearize(lambda x: ([apply_opaque_operation(x)], None), [x], [x], False)[
            1
        ],
        autograph=False,
    )
    with pytest.raises(LookupError, match="numpy_function"):
        traced()
    after = _gradient_registry._registry  # `tf.custom_gradient` adds an entry for each use.
    assert {k: v for k, v in after.items() if k in before or "CustomGradient" not in k} == before


def test_a_split_graph_stores_only_what_does_not_depend_on_the_late_argument():
    split = backend.Split(lambda w, x, v: tf.tanh(w * x) * v, "graph")
    w, x, v = (tf.constant(draw_normal(3, seed=seed)) for seed in range(3))
    (stored,) = split.prepare(w, x, v)
    np.testing.assert_allclose(stored, np.tanh(w * x), rtol=1e-5)
    np.testing.assert_allclose(split.finish([x], w, x, 2 * v), 2 * x * v)


def test_many_shapes_take_few_traces():
    traces = []

    def compute_total(x):
        traces.append(x.shape)
        return tf.reduce_sum(x)

    compiled = backend.Compiled(compute_total, "graph")
    assert [float(compiled(tf.ones((n, 2)))) for n in range(1, 20)] == list(range(2, 40, 2))
    assert len(traces) <= 4


def test_split_falls_back_to_one_stage_when_dynamic_dimensions_add_a_branch():
    def compute_value(w, x, v):
        return x * v if x.shape[0] else tf.cond(tf.size(x) > 0, lambda: x * v, lambda: x)

    split = backend.Split(compute_value, "graph")
    for n in range(1, 6):
        args = None, tf.ones(n), tf.constant(2.0)
        assert split.finish(split.prepare(*args), *args).numpy().tolist() == [2] * n
