import contextlib

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_cg
from keras_cg import limits
from keras_cg.curvature.jacobian import JacobianRows
from keras_cg.curvature.jacobian_passes import JacobianPasses
from keras_cg.objective.point import Point
from keras_cg.optimizers.newton import direct, local_model

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(45, 3)), RANDOM.normal(size=(45, 2))


class Curve(keras.Model):
    def __init__(self, formula, start):
        super().__init__(dtype="float64")
        self.formula = formula
        self.b = self.add_weight(shape=(len(start),), initializer="zeros")
        self.b.assign(np.array(start, "float64"))

    def call(self, x):
        return self.formula(ops.convert_to_tensor(self.b), x)


def apply_linear(b, x):
    return ops.matmul(x, b[:, None])


def compile_model(network, loss="mse", **options):
    model = keras_cg.wrap(network)
    model.compile(keras_cg.NewtonCG(**options), loss)
    return model


def fit_curve(formula, start, x, y, **options):
    model = compile_model(Curve(formula, start), **options)
    x, y = (np.array(a, "float64").reshape(len(a), -1) for a in (x, y))
    model.fit(x, y, epochs=300, verbose=0)
    assert model.stop_reason.startswith("converged")
    return model.network.b.numpy()


def create_network(inputs, *stack):
    return keras.Sequential([keras.Input((inputs,), dtype="float64"), *stack])


def create_float64_dense(units, activation=None, **options):
    return layers.Dense(units, activation, dtype="float64", **options)


def get_objective(model, x, y, sample_weight=None):
    return model.get_objective(model.create_source(x, y, sample_weight).read_epoch())


@pytest.mark.parametrize(("rows", "inputs", "space"), [(45, 3, "weights"), (6, 20, "samples")])
def test_weighted_ridge_regression_in_the_space_that_size_chooses(rows, inputs, space):
    random = np.random.default_rng(1)
    x, y = random.normal(size=(rows, inputs)), random.normal(size=(rows, 2))
    weight = np.arange(rows) % 3.0
    penalty = keras.regularizers.L2(0.125)
    model = compile_model(
        create_network(inputs, create_float64_dense(2, use_bias=False, kernel_regularizer=penalty))
    )
    model.fit(x, y, sample_weight=weight, batch_size=rows // 3, epochs=40, verbose=0)

    root = np.sqrt(weight / y.size)[:, None]
    stacked = np.vstack([root * x, np.sqrt(0.125) * np.eye(inputs)])
    expected = np.linalg.lstsq(stacked, np.vstack([root * y, np.zeros((inputs, 2))]))[0]
    assert model.optimizer.solver_used == space
    np.testing.assert_allclose(model.get_weights()[0], expected, atol=1e-7)


def test_a_condition_number_that_defeats_the_normal_equations():
    x = np.vander(np.linspace(0, 1, 60), 14)
    y = x.sum(axis=1)
    assert np.linalg.cond(x) > 1e9
    assert np.abs(np.linalg.solve(x.T @ x, x.T @ y) - 1).max() > 0.01
    np.testing.assert_allclose(fit_curve(apply_linear, np.zeros(14), x, y), 1, atol=1e-5)


@pytest.mark.parametrize("solver", direct.SPACES)
def test_parameters_from_1e_minus_8_to_1e8(solver):
    def apply_decay(b, x):
        return b[0] * 1e-8 * ops.exp(-b[1] * 1e8 * x) + b[2] * x

    x = np.linspace(0, 4, 20)
    b = fit_curve(apply_decay, [1e8, 1e-8, 0], x, 3 * np.exp(-2 * x) + x / 2, solver=solver)
    np.testing.assert_allclose(b, [3e8, 2e-8, 0.5], rtol=1e-9)


# Data, first starts and certified values from the NIST Statistical Reference Datasets.
NIST = {
    "BoxBOD": (
        lambda b, x: b[0] * (1 - ops.exp(-b[1] * x)),
        [1, 1],
        [1, 2, 3, 5, 7, 10],
        [109, 149, 149, 191, 213, 224],
        [2.1380940889e02, 5.4723748542e-01],
    ),
    "MGH09": (
        lambda b, x: b[0] * (x * x + x * b[1]) / (x * x + x * b[2] + b[3]),
        [25, 39, 41.5, 39],
        [4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625],
        [0.1957, 0.1947, 0.1735, 0.16, 0.0844, 0.0627, 0.0456, 0.0342, 0.0323, 0.0235, 0.0246],
        [1.9280693458e-01, 1.9128232873e-01, 1.2305650693e-01, 1.3606233068e-01],
    ),
}


@pytest.mark.parametrize("name", NIST)
def test_nist_to_six_digits(name):
    *problem, certified = NIST[name]
    np.testing.assert_allclose(fit_curve(*problem), certified, rtol=1e-6)


def test_units_with_almost_no_curvature_do_not_stall_the_fit():
    network = create_network(1, create_float64_dense(6, "tanh"), create_float64_dense(1))
    kernel, bias, last, offset = network.get_weights()
    unit_scales = np.array([1, 1, 1e-30, 1e-25, 1e-20, 1e-15])
    network.set_weights([kernel * unit_scales, bias, last * unit_scales[:, None], offset])
    x = np.linspace(-1, 1, 50)[:, None]
    losses = compile_model(network).fit(x, np.sin(4 * x), epochs=30, verbose=0).history["loss"]
    assert losses[-1] < 0.01 * losses[0]


def test_more_corrections_make_the_outputs_follow_the_linear_model(monkeypatch):
    monkeypatch.setattr(local_model, "_CORRECTION_TOLERANCE", 0)
    model = compile_model(
        create_network(3, create_float64_dense(8, "tanh"), create_float64_dense(2))
    )
    # With fewer residuals than weights, the linear model predicts a loss of zero.
    objective = get_objective(model, X[:5], np.asarray(model(X[:5])) + 0.1 * Y[:5])
    point = Point.at(objective)
    local = local_model.LocalModel([JacobianPasses(objective.terms[0])], "samples", point)

    def compute_loss_after_step():
        trial, _ = local.create_trial(1e-12, np.ones(objective.layout.size))
        return point.apply_step(trial.step).value

    with_one_iteration = compute_loss_after_step()
    monkeypatch.setattr(local_model, "_MIN_LARGE_OPERATIONS", 0)
    assert compute_loss_after_step() < 1e-4 * with_one_iteration


def take_three_steps(scope=contextlib.nullcontext, **options):
    keras.utils.set_random_seed(0)
    with scope():
        model = compile_model(
            create_network(3, create_float64_dense(4, "tanh"), create_float64_dense(2)), **options
        )
    model.fit(X, Y, batch_size=20, epochs=3, verbose=0)
    assert model.optimizer.solver_used == options.get("solver", "weights")
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


@pytest.fixture(scope="module")
def reference_weights():
    return take_three_steps()


def test_the_other_space_takes_the_same_steps(reference_weights):
    np.testing.assert_allclose(take_three_steps(solver="samples"), reference_weights, atol=1e-10)


def test_a_zero_cache_budget_takes_the_same_steps(reference_weights, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 0)
    np.testing.assert_allclose(take_three_steps(), reference_weights, atol=1e-10)


def test_two_replicas_take_the_same_steps(reference_weights, strategy):
    np.testing.assert_allclose(take_three_steps(strategy.scope), reference_weights, atol=1e-10)


def test_blocks_fit_the_budget_and_skip_rows_without_weight(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 2**16)
    x, weight = np.random.default_rng(1).normal(size=(600, 50)), np.arange(600) % 2.0
    objective = get_objective(compile_model(Curve(apply_linear, np.ones(50))), x, x[:, :1], weight)
    passes = [JacobianPasses(term) for term in objective.terms]
    blocks = list(JacobianRows(passes, Point.at(objective, np.ones(50))).generate_panels())
    assert max(block.nbytes for block in blocks) <= limits.CACHE_BYTES < x[1::2].nbytes
    np.testing.assert_allclose(np.concatenate(blocks), x[1::2] * np.sqrt(2 / 600))


def test_only_the_penalty_is_left_when_every_weight_is_zero():
    model = compile_model(create_network(3, create_float64_dense(2, kernel_regularizer="l2")))
    model.fit(X, Y, sample_weight=np.zeros(len(X)), epochs=12, verbose=0)
    assert np.abs(model.get_weights()[0]).max() < 1e-9


@pytest.mark.parametrize(
    ("rows", "width", "outputs", "dtype", "budget", "expected"),
    [
        (10_000, 400, 1, "float64", 2**31, "weights"),
        (10_000, 400, 1, "float32", 2**31, None),
        (500_000, 20, 1, "float32", 2**31, "weights"),
        (100, 5000, 1, "float32", 2**31, "samples"),
        (100, 5000, 1, "float32", 2**20, None),
        (20_000, 5000, 1, "float64", 2**31, None),
        (10, 2, 100, "float32", 2**31, None),
        (10, 1, 90, "float32", 2**31, "weights"),
        (2000, 1, 90, "float32", 2**31, None),
    ],
)
def test_the_choice_by_size(rows, width, outputs, dtype, budget, expected, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", budget)
    stack = [layers.Dense(units, dtype=dtype) for units in (width, outputs)]
    model = compile_model(keras.Sequential([keras.Input((1,), dtype=dtype), *stack]))
    objective = get_objective(model, np.zeros((rows, 1)), np.zeros((rows, outputs)))
    assert direct.choose_affordable_space(objective) == expected


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"preconditioner": None}])
def test_requesting_cg_overrides_the_choice_by_size(options):
    model = compile_model(create_network(3, create_float64_dense(2)), **options)
    model.fit(X, Y, verbose=0)
    assert model.optimizer.solver_used == "cg"


def test_a_model_that_mixes_examples_falls_back_or_is_rejected(capsys):
    def apply_centered(b, x):
        return apply_linear(b, x - ops.mean(x, axis=0))

    model = compile_model(Curve(apply_centered, np.ones(3)))
    model.fit(X, Y[:, :1], epochs=3, verbose=2)
    assert model.optimizer.solver_used == "cg"
    assert capsys.readouterr().out.count("in place of a direct solve, because an example") == 1
    with pytest.raises(ValueError, match="depend on the other examples"):
        compile_model(Curve(apply_centered, np.ones(3)), solver="weights").fit(
            X, Y[:, :1], verbose=0
        )


def test_an_unrelated_error_in_the_probe_is_raised_and_not_cached(monkeypatch):
    def raise_memory_error(*_, **__):
        raise MemoryError("out of memory")

    model, labels = (
        compile_model(
            create_network(3, create_float64_dense(2, "softmax")), "sparse_categorical_crossentropy"
        ),
        (Y[:, 0] > 0).astype(int),
    )
    with monkeypatch.context() as patch:
        patch.setattr(direct, "JacobianRows", raise_memory_error)
        with pytest.raises(MemoryError, match="out of memory"):
            model.fit(X, labels, verbose=0)
    if keras.backend.backend() == "tensorflow":  # JAX takes any label.
        with pytest.raises(Exception, match="label value of 7"):
            model.fit(X, np.append(labels[:-1], 7), verbose=0)
    model.fit(X, labels, verbose=0)
    assert model.optimizer.solver_used == "weights"


def test_flat_arrays_with_sample_weights_get_the_weighted_fit():
    t, sigma = np.linspace(0, 1, len(Y)), np.linspace(0.1, 1, len(Y))
    y = 2 * t + 1 + sigma * Y[:, 0]
    model = compile_model(Curve(lambda b, t: b[0] * t + b[1], [1, 0]))
    model.fit(t, y, sample_weight=1 / sigma**2, epochs=50, verbose=0)
    assert model.optimizer.solver_used == "weights"
    np.testing.assert_allclose(model.get_weights()[0], np.polyfit(t, y, 1, w=1 / sigma), rtol=1e-7)
