"""The optimizers against a NumPy reference, on least squares. These tests run on every backend."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops

import keras_cg
from block_oracle import DenseBlock, orthogonalize

TENSORFLOW = keras.backend.backend() == "tensorflow"
needs_tensorflow = pytest.mark.skipif(not TENSORFLOW, reason="needs the TensorFlow backend")
# Keras cannot compile on PyTorch without a C++ compiler.
MODES = {"eager": {"run_eagerly": True}, "graph": {"jit_compile": False}} | (
    {} if keras.backend.backend() == "torch" else {"xla": {"jit_compile": True}}
)


@keras.saving.register_keras_serializable(package="tests")
class ConjugateDescent(keras_cg.ConjugateGradient):
    def __init__(self, learning_rate, shrink=0.5, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.shrink = shrink

    def beta(self, gradient, previous_gradient, previous_direction):
        assert gradient.shape == previous_gradient.shape == previous_direction.shape
        assert len(gradient.shape) == 1
        descent = -ops.dot(previous_direction, previous_gradient)
        return self.shrink * ops.dot(gradient, gradient) / descent

    def get_config(self):
        return {**super().get_config(), "shrink": self.shrink}


FORMULAS = {
    keras_cg.RCG: lambda g, g0, d, y: g @ g / (d @ d),
    keras_cg.FletcherReeves: lambda g, g0, d, y: g @ g / (g0 @ g0),
    keras_cg.PolakRibiere: lambda g, g0, d, y: g @ y / (g0 @ g0),
    keras_cg.DaiYuan: lambda g, g0, d, y: g @ g / (d @ y),
    keras_cg.HestenesStiefel: lambda g, g0, d, y: g @ y / (d @ y),
    keras_cg.HagerZhang: lambda g, g0, d, y: (y - 2 * d * (y @ y) / (d @ y)) @ g / (d @ y),
    ConjugateDescent: lambda g, g0, d, y: -0.5 * g @ g / (d @ g0),
}
RATE, BATCH = 0.1, 4
_rng = np.random.default_rng(1)
X, Y, START = (_rng.normal(size=shape).astype("float32") for shape in ((32, 3), (32, 1), 4))


def compute_reference_iterates(
    rule, safeguards=True, rate=lambda k: RATE, clip=lambda g: g, decay=0.0, batch=BATCH
):
    """The weights (kernel, then bias) after each step of one pass."""
    inputs = np.column_stack([X, np.ones(len(X))])
    theta, path, g0, d = START.astype("float64"), [], None, np.zeros(4)
    for k, first in enumerate(range(0, len(X), batch)):
        a, b = inputs[first : first + batch], Y[first : first + batch, 0]
        g = clip(2 * a.T @ (a @ theta - b) / batch)
        beta = FORMULAS[rule](g, g0, d, g - g0) if k else 0.0
        if safeguards:
            beta = min(max(beta, 0), 0.9)
            beta *= g @ (beta * d - g) < 0
        g0, d = g, beta * d - g
        theta = theta * (1 - rate(k) * decay) + rate(k) * d
        path.append(theta)
    return np.array(path)


def create_linear_model(optimizer, dtype=None, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype=dtype)])
    model.set_weights([START[:3, None], START[3:]])
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def get_flat_weights(model):
    return np.concatenate([array.ravel() for array in model.get_weights()])


def train_model(model, rows=slice(None), x=X):
    model.fit(x[rows], Y[rows], batch_size=BATCH, shuffle=False, verbose=0)
    return get_flat_weights(model)


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("safeguards", [True, False])
@pytest.mark.parametrize("rule", FORMULAS)
def test_rule_follows_its_formula(rule, safeguards):
    tolerance = 1e-4 if safeguards else 2e-3  # a small denominator amplifies rounding errors
    model = create_linear_model(rule(RATE, safeguards=safeguards))
    assert_close(train_model(model), compute_reference_iterates(rule, safeguards)[-1], tolerance)


def test_restart_when_the_direction_is_not_a_descent_direction():
    variable, optimizer = keras.Variable([0.0]), keras_cg.FletcherReeves(1.0)
    for value in (1.0, 1.0, -1.0):
        optimizer.apply([ops.array([value])], [variable])
    # β = 0.9 throughout, so without the restart the last direction would be 1 - 0.9 · 1.9 < 0.
    assert_close(variable.numpy(), -1 - 1.9 + 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", [keras_cg.HagerZhang, ConjugateDescent])
def test_every_mode_of_execution(rule, mode):
    assert_close(
        train_model(create_linear_model(rule(RATE), **MODES[mode])),
        compute_reference_iterates(rule)[-1],
    )


@pytest.mark.parametrize(
    ("kind", "rule", "mode"),
    [
        ("diagonal", keras_cg.PolakRibiere, "graph"),
        ("kronecker", keras_cg.RCG, [*MODES][-1]),
        ("kronecker", ConjugateDescent, "graph"),
    ],
)
def test_a_preconditioned_rule_follows_its_formula(kind, rule, mode, tmp_path):
    rng = np.random.default_rng(0)
    x, y, theta = (rng.normal(size=shape) for shape in ((96, 2), (96, 3), (3, 3)))
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    model.set_weights([theta[:2], theta[2]])
    model.compile(rule(0.02, preconditioner=kind), "mse", **MODES[mode])
    model.fit(x[:48], y[:48], batch_size=8, shuffle=False, verbose=0)
    if rule is keras_cg.RCG:
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    model.fit(x[48:], y[48:], batch_size=8, shuffle=False, verbose=0)

    block, g0, d = DenseBlock((3, 3)), np.zeros(9), np.zeros(9)
    for step, rows in enumerate(np.arange(96).reshape(-1, 8), start=1):
        a = np.c_[x[rows], np.ones(8)]
        g = 2 * a.T @ (a @ theta - y[rows]) / 24
        p = block.update_matrix(g, 1 / step, 0.5)
        if kind == "kronecker":
            block.update_factors(g, 1 / step)
            if step in (1, 2, 4, 8):
                block.update_bases()
        g, root = g.ravel(), np.linalg.cholesky(p)
        h, h0 = np.linalg.solve(root, np.c_[g, g0]).T
        beta = np.clip(FORMULAS[rule](h, h0, root.T @ d, h - h0), 0, 0.9) if step > 1 else 0
        z = np.linalg.solve(p, g)
        g0, d = g, beta * (g @ (beta * d - z) < 0) * d - z
        theta = theta + 0.02 * d.reshape(3, 3)
    assert_close(get_flat_weights(model), theta.ravel(), 2e-3)


def test_a_hidden_kernels_direction_is_orthogonalised():
    layers = [keras.layers.Dense(3, use_bias=False, kernel_initializer="zeros") for _ in range(2)]
    kernels = keras.Sequential([keras.Input((3,)), *layers]).weights
    gradient = np.random.default_rng(0).normal(size=(3, 3))
    keras_cg.RCG(0.1, "kronecker").apply([ops.array(gradient, "float32")] * 2, kernels)
    hidden, output = (kernel.numpy() for kernel in kernels)
    assert_close(hidden, orthogonalize(output), 1e-3)
    assert np.abs(hidden - output).max() > 0.01


def test_a_preconditioner_handles_variables_without_a_gradient():
    layer = keras.layers.Dense(2)
    layer.build((1, 2))
    before, optimizer = layer.kernel.numpy(), keras_cg.RCG(0.1, "kronecker")
    optimizer.build(layer.weights)
    optimizer.apply([ops.array([1.0, -1.0])], [layer.bias])
    np.testing.assert_array_equal(layer.kernel.numpy(), before)
    np.testing.assert_array_equal(np.sign(layer.bias.numpy()), [-1, 1])


def clip_to_unit_norm(g):
    return g / max(1, np.linalg.norm(g))


OPTIONS = {
    "schedule": (
        {"learning_rate": keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.8)},
        {"rate": lambda k: RATE * 0.8**k},
    ),
    "clipvalue": ({"clipvalue": 0.5}, {"clip": lambda g: np.clip(g, -0.5, 0.5)}),
    "clipnorm": (
        {"clipnorm": 1.0},
        {"clip": lambda g: np.append(clip_to_unit_norm(g[:3]), clip_to_unit_norm(g[3:]))},
    ),
    "global_clipnorm": ({"global_clipnorm": 1.0}, {"clip": clip_to_unit_norm}),
    "weight_decay": ({"weight_decay": 0.3}, {"decay": 0.3}),
    "accumulation": ({"gradient_accumulation_steps": 2}, {"batch": 2 * BATCH}),
    "loss_scale_factor": ({"loss_scale_factor": 128.0}, {}),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_option_of_every_keras_optimizer(option):
    arguments, reference_arguments = OPTIONS[option]
    model = create_linear_model(keras_cg.RCG(**{"learning_rate": RATE} | arguments))
    assert_close(
        train_model(model), compute_reference_iterates(keras_cg.RCG, **reference_arguments)[-1]
    )


def test_moving_average():
    average, *later = compute_reference_iterates(keras_cg.RCG)
    for theta in later:
        average = 0.7 * average + 0.3 * theta
    assert_close(
        train_model(create_linear_model(keras_cg.RCG(RATE, use_ema=True, ema_momentum=0.7))),
        average,
    )


def test_dynamic_loss_scaling_skips_a_step_that_overflows():
    model = create_linear_model(keras.optimizers.LossScaleOptimizer(keras_cg.RCG(RATE)))
    train_model(model, slice(16))
    train_model(model, slice(BATCH), np.full_like(X, 1e30))
    assert_close(train_model(model, slice(16, None)), compute_reference_iterates(keras_cg.RCG)[-1])


@needs_tensorflow
def test_float64():
    floatx = keras.config.floatx()
    model = create_linear_model(None, "float64")
    keras.config.set_floatx("float64")
    try:
        model.compile(optimizer=keras_cg.HagerZhang(RATE), loss="mse")
        assert_close(train_model(model), compute_reference_iterates(keras_cg.HagerZhang)[-1], 1e-12)
    finally:
        keras.config.set_floatx(floatx)


@pytest.mark.parametrize("other", ["float16", pytest.param("float64", marks=needs_tensorflow)])
@pytest.mark.parametrize(
    ("rule", "beta"), [(keras_cg.FletcherReeves, 0.25), (ConjugateDescent, 0.125)]
)
def test_mixed_dtypes_with_squares_beyond_half_precision(rule, beta, other):
    variables = [keras.Variable([0.0], dtype=dtype) for dtype in ("float32", other)]
    optimizer = rule(1.0)
    for value in (1024.0, 512.0):
        optimizer.apply([ops.array([value], v.dtype) for v in variables], variables)
    assert_close([v.numpy() for v in variables], -1024 - 512 - beta * 1024)


def test_variable_without_a_gradient_stays_and_does_not_count():
    used, unused = keras.Variable([0.0]), keras.Variable([0.0])
    optimizer = keras_cg.FletcherReeves(1.0)
    optimizer.apply([ops.array([2.0]), ops.array([7.0])], [used, unused])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply([ops.array([1.0]), None], [used, unused])
    assert_close([used.numpy(), unused.numpy()], [[-2 - 1 - 2 / 4], [-7]])


@pytest.mark.parametrize("safeguards", [True, False])
@pytest.mark.parametrize("rule", FORMULAS)
def test_zero_and_repeated_gradients_keep_the_weights_finite(rule, safeguards):
    variable, optimizer = keras.Variable([1.0]), rule(RATE, safeguards=safeguards)
    for value in (0.0, 0.0, 1.0, 1.0, 0.0, 0.0):
        optimizer.apply([ops.array([value])], [variable])
    assert -1 < variable.numpy()[0] < 1


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=needs_tensorflow)])
def test_embedding_with_repeated_indices_equals_a_dense_layer(replicas, request):
    indices, table = np.random.default_rng(0).integers(3, size=len(X)), START[:3, None]

    def train_layer(layer, x):
        model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), layer])
        model.set_weights([table])
        model.compile(optimizer=keras_cg.RCG(RATE, loss_scale_factor=8.0), loss="mse")
        return train_model(model, x=x)

    expected = train_layer(
        keras.layers.Dense(1, use_bias=False), np.eye(3, dtype="float32")[indices]
    )
    with request.getfixturevalue("strategy").scope() if replicas == 2 else nullcontext():
        assert_close(train_layer(keras.layers.Embedding(3, 1), indices), expected)


@needs_tensorflow
@pytest.mark.parametrize("rule", [keras_cg.PolakRibiere, keras_cg.HagerZhang, ConjugateDescent])
def test_two_replicas_equal_one(rule, strategy):
    with strategy.scope():
        model = create_linear_model(rule(RATE, safeguards=False, weight_decay=0.3))
    assert_close(
        train_model(model), compute_reference_iterates(rule, safeguards=False, decay=0.3)[-1]
    )
    for variable in model.variables + model.optimizer.variables:
        np.testing.assert_array_equal(*strategy.experimental_local_results(variable.value))


@pytest.mark.parametrize("rule", [keras_cg.DaiYuan, ConjugateDescent])
def test_save_and_resume(rule, tmp_path):
    model = create_linear_model(rule(RATE, safeguards=False))
    train_model(model, slice(16))
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert type(resumed.optimizer) is rule
    assert_close(
        train_model(resumed, slice(16, None)),
        compute_reference_iterates(rule, safeguards=False)[-1],
    )


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=needs_tensorflow)])
def test_load_weights_before_the_optimizer_is_built(replicas, request, tmp_path):
    path = tmp_path / "model.weights.h5"
    model = create_linear_model(keras_cg.RCG(RATE))
    train_model(model, slice(16))
    model.save_weights(path)
    with request.getfixturevalue("strategy").scope() if replicas == 2 else nullcontext():
        resumed = create_linear_model(keras_cg.RCG())
        resumed.load_weights(path)
    assert_close(
        train_model(resumed, slice(16, None)), compute_reference_iterates(keras_cg.RCG)[-1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": -0.1}, "not negative. Received: learning_rate=-0.1"),
        ({"learning_rate": float("nan")}, "finite.*learning_rate=nan"),
        ({"learning_rate": "fast"}, "learning_rate=fast"),
        ({"safeguards": "no"}, "True or False. Received: safeguards='no'"),
        ({"momentum": 0.9}, "not recognized.*momentum"),
    ],
)
def test_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        keras_cg.RCG(**arguments)


def test_base_class_has_no_rule():
    with pytest.raises(TypeError, match="overrides `beta"):
        keras_cg.ConjugateGradient()


def test_custom_rule_must_return_a_scalar():
    class Elementwise(keras_cg.ConjugateGradient):
        def beta(self, gradient, previous_gradient, previous_direction):
            return gradient

    with pytest.raises(ValueError, match=r"scalar. Received: shape \(2,\)"):
        Elementwise().apply([ops.ones(2)], [keras.Variable([0.0, 0.0])])


@pytest.mark.parametrize("beta", [0.9, np.float64(0.9), ops.array(0.9, "float32")])
def test_constant_beta_is_momentum(beta):
    class Constant(keras_cg.ConjugateGradient):
        def beta(self, *vectors):
            return beta

    expected = train_model(create_linear_model(keras.optimizers.SGD(RATE, momentum=0.9)))
    assert_close(train_model(create_linear_model(Constant(RATE, safeguards=False))), expected)
