"""Edge cases for second-order optimizers. `objective_cases` has the table-driven ones."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import keras_cg
from keras_cg import limits
from keras_cg.curvature.products import Products
from keras_cg.objective.point import Point
from model_cases import tensorflow_only
from objective_cases import (
    CASES,
    Case,
    build_case,
    create_regression_case,
    create_sequential,
    draw_normal,
)
from objective_oracle import compute_relative_error, flatten_arrays, use_dtypes


def train(case, epochs, optimizer=None, **options):
    optimizer = optimizer or keras_cg.NewtonCG(seed=0)
    model = case.compile(keras_cg.wrap(case.model), optimizer=optimizer, **options)
    return model.fit(
        case.x, case.y, case.chunk, epochs, verbose=0, sample_weight=case.weight
    ).history["loss"]


def compute_curvature_matrix(case):
    case.compile()
    point = case.create_point()
    return np.stack(list(map(Products().at(point), np.eye(len(point.weights)))))


@pytest.mark.parametrize("activation", [None, "softmax"])
@pytest.mark.parametrize(
    ("loss", "y"),
    [(losses.SparseCategoricalCrossentropy, [0]), (losses.CategoricalCrossentropy, [[1.0, 0]])],
)
def test_cross_entropy_curvature_at_equal_logits(loss, y, activation):
    model = create_sequential(
        (1,), layers.Dense(2, activation, use_bias=False, kernel_initializer="zeros")
    )
    case = Case(model, np.ones((1, 1)), np.array(y), loss(from_logits=activation is None))
    np.testing.assert_allclose(compute_curvature_matrix(case), np.eye(2) / 2 - 1 / 4, atol=1e-6)


def test_flat_targets_are_not_broadcast():
    x, y = draw_normal(6, 2), draw_normal(6)
    case = Case(create_sequential((2,), layers.Dense(1, use_bias=False)), x, y)
    train(case, 8)
    assert (
        compute_relative_error(flatten_arrays(case.model.weights), np.linalg.lstsq(x, y)[0]) < 1e-2
    )


def test_multi_output_loss_matches_evaluate():
    case = build_case("dictionaries", "float32")
    expected = case.model.evaluate(case.x, case.y, verbose=0, return_dict=True)
    assert case.create_point().compute_logs() == pytest.approx(expected, rel=1e-5)


def test_a_coupled_loss_takes_one_chunk_or_says_why_it_cannot(monkeypatch):
    def compute_contrastive_loss(y, z):
        return ops.logsumexp(ops.matmul(z, ops.transpose(y)), axis=1) - ops.sum(z * y, axis=1)

    case = create_regression_case(draw_normal(6, 3), loss=compute_contrastive_loss)
    last = train(case, 2, keras_cg.NewtonCG(gradient_samples="all"))[-1]
    assert last == pytest.approx(
        float(ops.mean(compute_contrastive_loss(case.y, case.model(case.x)))), rel=1e-4
    )
    monkeypatch.setattr(limits, "CACHE_BYTES", 0)
    with pytest.raises(ValueError, match=r"couples examples.*batch_size=6"):
        train(case, 1, keras_cg.NewtonCG(gradient_samples="all"))


def test_a_term_that_bypasses_the_outputs_trains_to_a_small_residual():
    class Bypass(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            self.add_loss(ops.mean((self.dense(x) - 3 * x[:, :1] + 1) ** 2))
            return x

    assert train(Case(Bypass(), draw_normal(6, 2), None, None), 25)[-1] < 1e-8


@pytest.mark.parametrize("solver", ["cg", "samples"])
def test_unused_and_frozen_weights_stay_in_a_model_that_is_not_built(solver):
    case = CASES["subclassed"]()
    model = case.model
    model.repeated.build((None, 2))
    model.repeated.trainable = False
    fixed_weights = [*model.unused.weights, *model.repeated.weights]
    before = flatten_arrays(fixed_weights)
    history = train(case, 3, keras_cg.NewtonCG(solver=solver))
    assert history[-1] < history[0]
    assert np.array_equal(flatten_arrays(fixed_weights), before)


@tensorflow_only
def test_an_embedding_on_two_replicas_trains_like_a_one_hot_layer(strategy):
    def train_weights(layer, x):
        model = keras.Sequential([layer, layers.Activation("tanh")])
        model(x)
        model.set_weights([draw_normal(3, 2)])
        train(Case(model, x, draw_normal(6, 2)), 2, keras_cg.NewtonCG.classic())
        return flatten_arrays(model.weights)

    x = np.array([0, 2, 2, 0, 2, 1])
    with strategy.scope():
        actual = train_weights(layers.Embedding(3, 2), x)
    assert (
        compute_relative_error(actual, train_weights(layers.Dense(2, use_bias=False), np.eye(3)[x]))
        < 1e-5
    )


@tensorflow_only
def test_op_without_a_second_derivative_is_correct_or_reported():
    import tensorflow as tf

    @tf.custom_gradient
    def multiply_by_two(x):
        def compute_gradient(u):
            return tf.reshape(tf.numpy_function(lambda u: 2 * u, [u], u.dtype), tf.shape(u))

        return 2 * x, compute_gradient

    def compute_product(function, route):
        keras.utils.set_random_seed(0)
        case = create_regression_case(
            draw_normal(6, 3), layers.Dense(2), layers.Lambda(function, name="opaque")
        )
        case.compile()
        point = case.create_point()
        return Products(route=route).at(point)(np.ones_like(point.weights))

    with pytest.raises(ValueError, match="layer 'opaque'"):
        compute_product(multiply_by_two, "reverse")
    assert (
        compute_relative_error(
            compute_product(multiply_by_two, "auto"), compute_product(lambda x: 2 * x, "auto")
        )
        < 1e-5
    )


@pytest.mark.parametrize(
    ("create_layer", "cause"),
    [
        (lambda: layers.SpectralNormalization(layers.Dense(2)), "assigns to the trainable weight"),
        (lambda: layers.SimpleRNN(2, stateful=True), "stateful=True"),
        (lambda: layers.Dense(2, lambda x: x + np.random.default_rng().normal()), "two losses"),
    ],
)
def test_non_repeatable_loss_is_rejected(create_layer, cause):
    model = keras.Sequential([keras.Input(batch_shape=(6, 1, 2)), create_layer(), layers.Flatten()])
    case = Case(model, draw_normal(6, 1, 2), draw_normal(6, 2))
    case.compile()
    with pytest.raises(ValueError, match=cause):
        case.create_point()


@pytest.mark.parametrize(
    ("pool", "shape", "window"),
    [
        (layers.MaxPooling2D, (5, 5, 2), (2,)),
        (layers.MaxPooling2D, (5, 5, 2), (3, 2, "same")),
        (layers.MaxPooling3D, (3, 3, 3, 2), (2, 2, "same")),
    ],
)
def test_pooling_ties_keep_the_matrix_symmetric(pool, shape, window):
    """Only the second channel varies, and the kernel ignores it."""
    x = draw_normal(6, *shape)
    x[..., 0] = 1
    first = layers.Dense(1)
    case = create_regression_case(x, first, pool(*window))
    first.kernel.assign([[1.0], [0.0]])
    case.chunk = 6
    actual = compute_curvature_matrix(case)
    assert compute_relative_error(actual, actual.T) < 1e-5
    assert np.linalg.eigvalsh(actual).min() > -1e-5 * actual.max()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_dropout_keeps_one_mask_through_a_step(jit_compile):
    """The loss is quadratic for one mask, so the value, gradient and product predict each other."""
    case = create_regression_case(draw_normal(6, 8), layers.Dropout(0.5))
    case.compile(jit_compile=jit_compile)
    point = case.create_point()
    v = draw_normal(len(point.weights)).astype("float64")
    product, moved = Products().at(point)(v), point.apply_step(v)
    assert moved.value == pytest.approx(point.value + v @ (point.gradient + product / 2), rel=1e-4)
    assert compute_relative_error(moved.gradient - point.gradient, product) < 1e-4
    assert (
        compute_relative_error(
            Point.at(point.objective, point.weights, seed=1).gradient, point.gradient
        )
        > 0.01
    )


@tensorflow_only  # It reads values while they are differentiated.
def test_dropout_draws_a_new_mask_for_each_chunk_and_step():
    masks = []

    def record(y, z):
        masks.append(tuple(ops.convert_to_numpy(z).ravel() == 0))
        return ops.mean((y - z) ** 2, axis=-1)

    model = create_sequential((1,), layers.Dense(30), layers.Dropout(0.5))
    case = Case(model, np.ones((4, 1)), np.ones((4, 30)), record, chunk=2)
    model = case.compile(
        keras_cg.wrap(model), optimizer=keras_cg.NewtonCG.classic(), run_eagerly=True
    )
    steps = []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: masks.clear(),
        on_epoch_end=lambda *_: steps.append({mask for mask in masks if len(mask) == 60}),
    )
    model.fit(case.x, case.y, 2, epochs=3, verbose=0, callbacks=[callback])
    assert [len(steps[1]), len(steps[2]), len(steps[1] | steps[2])] == [2, 2, 4]


def test_moving_statistics_are_pooled_over_one_pass_at_the_accepted_weights():
    x = draw_normal(14, 3) + np.arange(14, dtype="float32")[:, None]
    first, norm = layers.Dense(2), layers.BatchNormalization(momentum=0.99)
    train(
        Case(create_sequential((3,), first, norm, layers.Dense(1)), x, draw_normal(14), chunk=4), 5
    )
    np.testing.assert_allclose(norm.moving_mean, np.mean(first(x), axis=0), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(norm.moving_variance, np.var(first(x), axis=0), rtol=1e-3)


def test_run_eagerly_takes_the_same_steps():
    histories = [
        train(build_case("dense"), 2, keras_cg.NewtonCG(solver="cg", seed=0), run_eagerly=eagerly)
        for eagerly in (False, True)
    ]
    np.testing.assert_allclose(*histories, rtol=1e-6)


def test_training_restores_patched_layer_attributes():
    with use_dtypes("float32"):
        stack = [layers.Conv2D(2, 2), layers.BatchNormalization(), layers.MaxPooling2D()]
        case = create_regression_case(draw_normal(6, 3, 3, 1), *stack, layers.Dropout(0.1))
    case.model(case.x)
    before = [dict(vars(layer)) for layer in case.model.layers]
    train(case, 1)
    for layer, attributes in zip(case.model.layers, before, strict=True):
        assert vars(layer).keys() == attributes.keys()
        for name in ("activation", "momentum"):
            assert vars(layer).get(name) == attributes.get(name)
