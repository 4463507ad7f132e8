"""Neither the chunks nor the replicas change the result, and neither causes tracing."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers

import keras_cg
from keras_cg.curvature.products import Products
from keras_cg.data.sources import Source
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point
from model_cases import tensorflow_only
from objective_cases import build_case, create_sequential, draw_normal
from objective_checks import check_derivatives
from objective_oracle import compute_relative_error, flatten_arrays, use_dtypes


def test_any_chunk_size():
    """The masks and weights give each chunk another divisor. Six sizes force dynamic shapes."""
    name = "reduction_mean_with_sample_weight"
    case = build_case(name)
    objective = case.create_point().objective
    for size in range(1, 7):
        source = Source(case.x, case.y, case.weight, dtype="float64", batch_size=size)
        objective.set_examples(source.read_epoch())
        check_derivatives(name, Point.at(objective), case.tolerance)


@tensorflow_only
@pytest.mark.parametrize(("name", "inside"), [("side_terms", True), ("dictionaries", False)])
def test_two_replicas(strategy, name, inside):
    with strategy.scope():
        case = build_case(name)
    with strategy.scope() if inside else contextlib.nullcontext():
        point = case.create_point(2)
        Products().at(point)(point.gradient)  # Traces here; the oracle must stay out of the scope.
    check_derivatives(name, point, case.tolerance)


@tensorflow_only
@pytest.mark.parametrize(("rows", "solver"), [(5, "cg"), (1, "samples")])
def test_uneven_and_empty_shards_train_like_one_device(strategy, rows, solver):
    def train(build_scope, fit_scope):
        with build_scope():
            case = build_case("dense")
            optimizer = keras_cg.NewtonCG(solver=solver, seed=0)
            model = case.compile(keras_cg.wrap(case.model), optimizer=optimizer)
        before = flatten_arrays(model.trainable_variables)
        with fit_scope():
            model.fit(case.x[:rows], case.y[:rows], batch_size=4, epochs=2, verbose=0)
        return flatten_arrays(model.trainable_variables) - before

    no_scope = contextlib.nullcontext
    distributed = train(strategy.scope, strategy.scope if solver == "cg" else no_scope)
    assert compute_relative_error(distributed, train(no_scope, no_scope)) < 1e-6


def test_batches_of_many_lengths():
    def compute_derivatives(batches):
        objective = Objective.from_model(
            model, Source((b for b in batches), dtype="float64").read_epoch()
        )
        point = Point.at(objective)
        return np.r_[point.value, point.gradient, Products().at(point)(np.ones_like(point.weights))]

    with use_dtypes("float64"):
        model = create_sequential(
            (None,), layers.Embedding(5, 2, mask_zero=True), layers.Dense(1, "tanh")
        )
    model.compile(loss="mse")
    rng = np.random.default_rng(0)
    batches = [(rng.integers(1, 5, (2, n)), draw_normal(2, n, 1)) for n in range(1, 7)]
    padded = np.zeros((12, 6), int), np.zeros((12, 6, 1))
    for n, (x, y) in enumerate(batches, 1):
        padded[0][2 * n - 2 : 2 * n, :n], padded[1][2 * n - 2 : 2 * n, :n] = x, y
    assert (
        compute_relative_error(compute_derivatives(batches), compute_derivatives([padded])) < 1e-9
    )


@pytest.mark.parametrize("solver", ["cg", "weights"])
def test_later_steps_do_not_retrace(solver):
    calls, call_counts = [], []
    case = build_case("dense", "float32")
    case.model.layers[0].activation = lambda x: (calls.append(None), keras.ops.tanh(x))[1]
    model = case.compile(keras_cg.wrap(case.model), optimizer=keras_cg.NewtonCG(solver=solver))
    counter = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: call_counts.append(len(calls)))
    model.fit(case.x, case.y, batch_size=4, epochs=4, verbose=0, callbacks=[counter])
    assert call_counts == call_counts[:1] * 4
