"""The analysis of a model before the first step does not change its objective."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cg
from keras_cg.backend import backend
from keras_cg.curvature import routes
from keras_cg.curvature.products import Products
from keras_cg.objective.point import Point
from model_cases import (
    X,
    Y,
    compile_model,
    create_dense,
    create_linear_model,
    create_mlp,
    fit,
    tensorflow_only,
)
from objective_cases import Case, create_sequential, draw_normal
from objective_oracle import compute_relative_error

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf


def create_point(model, x=X, y=Y, chunk=64, **options):
    case = Case(model, x, y, chunk=chunk, **options)
    case.compile()
    return case.create_point()


class Affine(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 2), initializer="ones")

    def call(self, x):
        return ops.tanh(ops.matmul(x, self.kernel) / 4)


@tensorflow_only
def test_tf_function_changes_no_derivative():
    class Decorated(Affine):
        @tf.function
        def call(self, x):
            if tf.reduce_sum(x) > 1e9:  # Only AutoGraph can trace this.
                x = -x
            return self.call_compiled(x)

        @tf.function(jit_compile=True)
        def call_compiled(self, x):
            return Affine.call(self, x)

    class Parent(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = Decorated(), create_dense(1)

        def call(self, x):
            return self.last(self.first(x))

    def compute_derivatives(model):
        point = create_point(model)
        return np.r_[point.gradient, Products().at(point)(np.ones_like(point.weights))]

    parent, plain = Parent(), create_sequential((3,), Affine(), create_dense(1))
    assert compute_relative_error(compute_derivatives(parent), compute_derivatives(plain)) < 1e-5
    parent.first.kernel.assign(
        np.zeros((3, 2))
    )  # The layer's traces captured no substituted value.
    assert not np.any(parent(X))


@tensorflow_only
def test_weight_read_outside_keras_is_reported():
    class CachingLayer(Affine):
        def call(self, x):
            return ops.matmul(x, getattr(self, "cached", self.kernel))

    model = create_sequential((3,), CachingLayer(name="keeping"), create_dense(1))
    model.layers[0].cached = model.layers[0].kernel.value
    with pytest.raises(ValueError, match=r"keeping/.* outside Keras"):
        create_point(model)


@tensorflow_only
def test_trainable_tf_variable_is_reported():
    rates = [tf.Variable(1.0), tf.Variable(1.0)]
    model = create_linear_model(activation=lambda x: x * rates[1])
    layer = model.layers[0]
    layer.counter, layer.spare = tf.Variable(0), rates[0]
    create_point(model)
    layer.rates = rates
    with pytest.raises(ValueError, match=r"(?s)`rates`.*add_weight"):
        create_point(model)
    layer.kernel.trainable = layer.bias.trainable = False
    del layer.counter, layer.spare
    with pytest.raises(ValueError, match="`rates`"):
        create_point(model)


def test_weight_built_in_training_mode_is_trained():
    class LazyModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.always, self.late = create_dense(1), create_dense(1)

        def call(self, x, training=False):
            return self.always(x) + (self.late(x) if training else 0)

    assert np.count_nonzero(create_point(LazyModel()).gradient) == 8


@pytest.mark.parametrize(
    "activation", [ops.stop_gradient, ops.round, lambda x: ops.cast(x > 0, x.dtype)]
)
def test_loss_without_gradients_is_rejected(activation):
    with pytest.raises(ValueError, match="No gradients"):
        create_point(create_linear_model(activation=activation))


def test_complex_weights_are_rejected():
    layer = layers.Dense(1)
    layer.add_weight(shape=(), initializer="zeros", dtype="complex64", name="phase")
    with pytest.raises(ValueError, match="phase' is complex64"):
        create_point(create_sequential((3,), layer))


@tensorflow_only
def test_tf_random_is_rejected():
    with pytest.raises(ValueError, match="two losses"):
        create_point(create_linear_model(activation=lambda x: x + tf.random.normal(tf.shape(x))))


def test_flat_arrays_keep_their_sample_weights():
    class Line(keras.Model):
        def __init__(self):
            super().__init__()
            self.slope = self.add_weight(shape=(), initializer="ones")

        def call(self, t):
            return self.slope * t

    t, y, weight = X[:, 0], Y[:, 0], np.exp(2 * X[:, 1])
    model = compile_model("direct", Line())
    loss = fit(model, t, y, sample_weight=weight, epochs=12)["loss"][-1]
    slope = np.sum(weight * t * y) / np.sum(weight * t * t)
    assert model.optimizer.solver_used == "weights"
    assert float(model.slope.numpy()) == pytest.approx(slope, rel=1e-3)
    evaluated = model.evaluate(t, y, sample_weight=weight, verbose=0)
    assert [loss, evaluated] == pytest.approx([np.mean(weight * (slope * t - y) ** 2)] * 2, 1e-4)


@pytest.mark.parametrize("kind", ["keras", pytest.param("tf", marks=tensorflow_only)])
def test_a_variable_in_the_loss_counts_from_the_next_step(kind):
    shift = keras.Variable(0.0) if kind == "keras" else tf.Variable(0.0)
    model = compile_model(
        network=create_linear_model(), loss=lambda y, z: ops.mean((y + shift - z) ** 2, axis=-1)
    )
    change = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: shift.assign(5.0))
    history = fit(model, epochs=2, callbacks=[change], validation_data=(X, Y))
    expected = np.mean((Y + 5 - ops.convert_to_numpy(model(X))) ** 2)
    assert [history["loss"][1], history["val_loss"][1]] == pytest.approx([expected] * 2, rel=1e-5)
    assert history["gradient_norm"][1] > 9


@pytest.mark.parametrize("positive_rows", [slice(17, 18), slice(20, None), slice(0, 0)])
def test_dice_coupling_is_detected_for_any_mask(positive_rows):
    masks = np.zeros((len(X), 2), "uint8")
    masks[positive_rows] = 1
    model = create_sequential((3,), create_dense(2, "sigmoid"))
    assert create_point(model, y=masks, chunk=8, loss="dice").objective.couples_examples


def test_a_first_batch_of_one_row_hides_no_coupling(capsys):
    def compute_normalized_loss(y, z):
        return ops.mean((y - z) ** 2) / ops.mean(y**2)

    model = compile_model(network=create_linear_model(), loss=compute_normalized_loss)
    model.train_on_batch(X[:1], Y[:1])
    loss = fit(model, epochs=2, batch_size=8, verbose=2)["loss"][-1]
    assert loss == pytest.approx(float(compute_normalized_loss(Y, model(X))), rel=1e-5)
    assert capsys.readouterr().out.count("because the loss couples examples") == 1


def test_a_mean_over_tokens_that_are_never_padding_does_not_couple():
    def compute_masked_loss(y, z):
        mask = ops.cast(y != 0, z.dtype)
        return ops.sum(mask * (y - z) ** 2) / ops.sum(mask)

    assert not create_point(
        create_linear_model(), chunk=8, loss=compute_masked_loss
    ).objective.couples_examples


def test_a_loss_that_flattens_its_values_keeps_its_divisor():
    model, y = create_sequential((3,), create_dense(2)), draw_normal(len(X), 2)
    point = create_point(model, y=y, chunk=8, loss=lambda y, z: ops.ravel((y - z) ** 2))
    assert point.value == pytest.approx(float(np.mean((model(X) - y) ** 2)), rel=1e-5)


NEIGHBOR_INDICES = np.roll(np.arange(len(X), dtype="int32"), 1)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: ops.matmul(np.eye(len(X), dtype="float32")[NEIGHBOR_INDICES], x),
        lambda x: ops.take(x, NEIGHBOR_INDICES[: x.shape[0]], axis=0),  # It traces on any rows.
    ],
)
def test_graph_convolution_uses_one_chunk(mix):
    network = create_mlp(layers.Lambda(mix, output_shape=(4,)))
    model = compile_model(network=network)
    history = fit(model, batch_size=len(X))["loss"]
    assert model._compiled.objective.couples_examples
    assert history[-1] == pytest.approx(float(np.mean((network(X) - Y) ** 2)), rel=1e-5)
    assert history[-1] < history[0]


def test_batch_statistics_come_from_new_chunks_at_each_step():
    point = create_point(create_mlp(layers.BatchNormalization()), chunk=8)
    objective = point.objective
    first, second = (Point.at(objective, seed=seed) for seed in (1, 2))
    chunks = [{frozenset(rows) for rows in p.parts[0].subset.chunk_rows} for p in (first, second)]
    assert objective.is_random
    assert chunks[0].isdisjoint(chunks[1])
    assert set().union(*chunks[0]) == set(range(len(X)))
    assert first.apply_step(np.zeros_like(first.weights)).value == first.value != second.value


def test_analysis_traces_once_and_makes_no_pass():
    class CountingDense(layers.Dense):
        __module__ = "keras.layers"

        def call(self, x):
            calls.append(x.shape[0])
            return super().call(x)

    calls = []
    point = create_point(
        create_sequential((3,), CountingDense(2)), y=draw_normal(len(X), 2), chunk=8
    )
    assert point.parts[0].term.head_sizes.tolist() == [1]
    assert calls == [7]


@tensorflow_only
def test_label_out_of_range_raises_the_original_error():
    y = np.full(len(X), 5)
    point = create_point(
        create_sequential((3,), create_dense(2, "softmax")),
        y=y,
        loss="sparse_categorical_crossentropy",
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 5"):
        Products().at(point)


def test_running_out_of_memory_changes_no_route(monkeypatch):
    def raise_memory_error(*args, **kwargs):
        raise MemoryError

    point, products = create_point(create_linear_model()), Products()
    with monkeypatch.context() as patch:
        patch.setattr(backend, "linearize", raise_memory_error)
        with pytest.raises(MemoryError):
            products.at(point)
    assert products.at(point).route == routes.ROUTES[0]


def test_slower_route_is_reported_once(capsys):
    model = compile_model(
        keras_cg.NewtonCG.classic(max_cg_iterations=1), create_linear_model(), run_eagerly=True
    )
    fit(model, epochs=2, verbose=2)
    notice = "Using the forward route for curvature products, because the linearized route fails"
    assert capsys.readouterr().out.count(notice) == 1
