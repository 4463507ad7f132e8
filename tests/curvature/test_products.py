"""The objective's value, gradient and products against the dense oracle."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_cg
from keras_cg import limits
from keras_cg.curvature.products import Products
from model_cases import tensorflow_only
from objective_cases import CASES, build_case, create_regression_case, draw_normal
from objective_checks import check_derivatives, check_product, get_expected_product
from objective_oracle import Oracle, compute_relative_error, flatten_arrays, use_dtypes


# JAX has no strings, and takes attention's softmax in float32: too coarse for finite differences.
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[tensorflow_only] * (n in ("strings", "attention"))) for n in CASES],
)
def test_every_case_in_float64_under_the_default_floatx(name):
    case = build_case(name)
    check_derivatives(name, case.create_point(), case.tolerance)


@pytest.mark.parametrize(("name", "route"), [("pooling_2d", "forward"), ("side_terms", "reverse")])
def test_each_route(name, route):
    assert check_product(name, build_case(name).create_point(), 2e-5, route=route) == route


@pytest.mark.parametrize(
    ("name", "route"),
    [("side_terms", "linearized"), ("softmax_dense", "forward"), ("pooling_2d", "reverse")],
)
def test_exact_hessian(name, route):
    check_product(name, build_case(name).create_point(), 2e-5, "hessian", route)
    assert (
        compute_relative_error(
            *(get_expected_product(name, kind)[1] for kind in ("hessian", "gauss_newton"))
        )
        > 1e-3
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("dictionaries", {"run_eagerly": True}), ("pooling_2d", {"jit_compile": True})],
)
def test_eager_and_xla_in_float32(name, options):
    check_derivatives(name, build_case(name, "float32", **options).create_point(), 1e-4)


def test_xla_tells_close_entries_of_a_pooling_window_apart():
    def create_pooling_case():
        x = np.concatenate([1 + draw_normal(6, 6, 1) / 1000, draw_normal(6, 6, 1)], axis=-1)
        case = create_regression_case(x, layers.Conv1D(1, 1), layers.MaxPooling1D(3, 2, "same"))
        case.model.layers[0].kernel.assign([[[1.0], [0.0]]])
        case.model.layers[-1].kernel.assign(draw_normal(3, 2))
        case.compile(jit_compile=True)
        return case

    with use_dtypes("float64", "float64"):
        case = create_pooling_case()
        oracle = Oracle(case.model, case.x, case.y, step=1e-8)
    v = np.ones_like(oracle.theta)
    assert (
        compute_relative_error(
            Products().at(create_pooling_case().create_point(6))(v), oracle.gauss_newton(v)
        )
        < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "policy", "tolerance"),
    [
        ("dictionaries", "mixed_float16", 0.01),
        ("resizing", "mixed_float16", 0.01),
        ("own_loss", "mixed_bfloat16", 0.05),
        ("side_terms", "mixed_bfloat16", 0.05),
    ],
)
def test_mixed_precision(name, policy, tolerance):
    check_derivatives(name, build_case(name, policy).create_point(), tolerance)


def test_float64_loses_no_precision_in_the_loss():
    case = build_case("dense")
    w1, b1, w2, b2 = case.model.get_weights()
    case.y = np.tanh(case.x @ w1 + b1) @ w2 + b2 + 1e-10
    assert case.create_point().value == pytest.approx(1e-20, rel=1e-4, abs=0)


def test_one_float32_layer_among_float64():
    case = build_case("dense")
    first = layers.Dense(3, "tanh", dtype="float32")
    model = keras.Sequential([keras.Input((3,)), first, case.model.layers[-1]])
    first.set_weights(case.model.layers[0].get_weights())
    case.model = case.compile(model)
    check_derivatives("dense", case.create_point(), 1e-5)


def test_no_room_for_caches(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 0)
    monkeypatch.setattr(limits, "DATA_BYTES", 0)
    check_derivatives("dense", build_case("dense").create_point(), 2e-5)


def test_the_operator_is_at_the_weights_that_it_was_made_at():
    case = build_case("logits_sparse")
    operator = keras_cg.GaussNewton(case.model, case.x, case.y, case.weight, batch_size=4)
    v, expected = get_expected_product("logits_sparse", "gauss_newton")
    weights = case.model.get_weights()
    case.model.set_weights([0 * w for w in weights])

    parts = np.split(v, np.cumsum([w.size for w in weights[:-1]]))
    vectors = [part.reshape(w.shape) for part, w in zip(parts, weights, strict=True)]
    assert compute_relative_error(flatten_arrays(operator.matvec(vectors)), expected) < 2e-5
    assert compute_relative_error(operator.as_scipy() @ v, expected) < 2e-5
    with pytest.raises(ValueError, match="shapes of the trainable variables"):
        operator.matvec(vectors[::-1])


def test_the_operator_needs_a_compiled_model():
    case = CASES["dense"]()
    with pytest.raises(ValueError, match="compile"):
        keras_cg.GaussNewton(case.model, case.x, case.y)


@tensorflow_only
def test_a_route_that_loses_a_tangent_is_rejected():
    with pytest.raises(ValueError, match="UpSampling2D"):
        Products(route="forward").at(build_case("resizing").create_point())
