"""What each private hook is relied on to do. A failure here means that Keras has changed it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_cg.backend import keras_private, losses
from objective_cases import create_sequential, draw_normal

X, Y = ops.convert_to_tensor(draw_normal(4, 2)), ops.convert_to_tensor(draw_normal(4, 1))


@pytest.fixture
def model():
    model = create_sequential((2,), layers.Dense(1, kernel_regularizer="l2"))
    model.compile(loss="mse", metrics=["mae"])
    return model


def test_all_layers_reaches_nested_ones():
    inner = layers.Dense(1)
    outer = keras.Sequential([layers.TimeDistributed(inner)])
    assert set(keras_private.get_all_layers(outer)) == {outer.layers[0], inner}


def test_compiled_like_carries_all_that_compile_sets_for_the_loss_and_metrics(model):
    network = create_sequential((2,), layers.Dense(1))
    model_copy = keras_private.create_compiled_copy(network, model)
    logs = model_copy.test_step((X, Y))
    assert float(logs["loss"]) == pytest.approx(np.mean((network(X) - Y) ** 2))
    assert float(logs["mae"]) == pytest.approx(np.mean(np.abs(network(X) - Y)))
    assert model_copy.weights[0] is network.weights[0]
    assert not network.compiled


def test_call_and_compute_loss_pass_training_only_where_it_is_taken():
    class Without(keras.Model):
        def call(self, x):
            return x

        def compute_loss(self, x, y, y_pred, sample_weight):
            return sample_weight

    class With(keras.Model):
        def call(self, x, training=False):
            return x * float(training)

        def compute_loss(self, x, y, y_pred, sample_weight, training=False):
            return sample_weight * training

    for model in (Without(), With()):
        assert np.array_equal(keras_private.call(model, X, True), X)
        assert keras_private.compute_loss(model, X, Y, Y, 3, True) == 3


def test_omit_weight_penalties(model):
    model_copy = keras_private.create_compiled_copy(model, model)
    keras_private.omit_weight_penalties(model_copy)
    assert (len(model.losses), len(model_copy.losses)) == (1, 0)


def test_sum_added_losses_in():
    model = create_sequential(
        (2,), layers.Dense(1, activity_regularizer="l2", dtype="mixed_bfloat16")
    )
    model.compile()
    keras_private.cast_added_losses(model, "float32")
    loss = model.compute_loss(X, None, model(X))
    assert keras.backend.standardize_dtype(loss.dtype) == "float32"


def two_heads():
    inputs = keras.Input((2,))
    model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile(loss=["mse", "mae"], loss_weights=[2, 3], metrics=[["mae"], []])
    model.test_step((X, [Y, Y]))
    return model


def test_logged_metrics_leave_out_the_losses():
    (metric,) = keras_private.get_logged_metrics(two_heads())
    assert list(metric.result()) == ["a_mae"]


def test_hooked_loss_computes_each_head_before_its_weight():
    model, seen = two_heads(), []

    def intercept_call(name, loss, y, y_pred, weight):
        seen.append((name, isinstance(loss, keras.losses.Loss)))
        return ops.convert_to_tensor(10.0 ** len(seen))

    losses.HookedLoss(model).install(model, intercept_call)
    assert float(model.compute_loss(X, [Y, Y], model(X))) == 2 * 10 + 3 * 100
    assert seen == [("a", True), ("b", True)]


def test_restored_epoch_is_what_backup_and_restore_sets(model, tmp_path):
    assert keras_private.get_restored_epoch(model) is None
    model.optimizer.build(model.trainable_variables)
    backup = keras.callbacks.BackupAndRestore(str(tmp_path))
    backup.set_model(model)
    backup.on_epoch_end(2)
    backup.on_train_begin()
    assert keras_private.get_restored_epoch(model) == 3


def test_validates_after(model):
    assert [keras_private.should_validate(model, epoch, 2) for epoch in (0, 1)] == [False, True]


def test_logs_as_list_puts_the_loss_first(model):
    model.test_step((X, Y))
    assert keras_private.flatten_logs(model, {"mae": 2.0, "loss": 1.0}) == [1.0, 2.0]


def test_default_seed_generator():
    def draw():
        with keras_private.use_seed_generator(keras.random.SeedGenerator(1)):
            return keras.random.normal((3,))

    assert np.array_equal(draw(), draw())
    assert not np.array_equal(keras.random.normal((3,)), draw())


def test_cross_entropy_reads_the_attached_logits():
    probabilities = keras.activations.softmax(X)
    assert keras_private.get_logits(probabilities) is X
    keras_private.set_logits(probabilities, ops.zeros_like(X))
    values = keras.losses.sparse_categorical_crossentropy(np.zeros(4), probabilities)
    np.testing.assert_allclose(values, np.log(2), rtol=1e-6)


def test_losses_honour_the_mask():
    y_pred, mask = Y + 1, ops.convert_to_tensor([True, False, True, False])
    keras_private.set_mask(y_pred, mask)
    assert keras_private.get_mask(y_pred) is mask
    assert float(keras.losses.MeanSquaredError("sum")(Y, y_pred)) == pytest.approx(2)


def test_loss_in_copies_the_loss_in_another_dtype():
    loss = keras.losses.MeanSquaredError()
    assert (
        keras.backend.standardize_dtype(losses.cast_loss(loss, "float16")(Y, Y).dtype) == "float16"
    )
    assert loss.dtype == "float32"


def test_convolution_is_the_base_of_every_rank():
    kinds = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
    assert all(issubclass(kind, keras_private.Convolution) for kind in kinds)


def test_array_reader_reads_rows_of_arrays_and_nothing_else():
    x, y = draw_normal(5, 2), np.array([0, 1, 1, 0, 1])
    adapter = keras_private.get_data_adapter({"a": x}, y, None, 2, None, False, {0: 2.0, 1: 3.0})
    size, read = keras_private.create_array_reader(adapter)
    inputs, targets, weights = read(np.array([3, 1]))
    assert (size, targets.tolist(), weights.tolist()) == (5, [0, 1], [2, 3])
    assert np.array_equal(inputs["a"], x[[3, 1]])
    assert (
        keras_private.create_array_reader(keras_private.get_data_adapter((x, y) for _ in "ab"))
        is None
    )


def test_train_validation_split_keeps_the_last_rows_for_validation():
    (train, _), (held, _) = keras_private.train_validation_split((np.arange(4), None), 0.25)
    assert (train.tolist(), held.tolist()) == ([0, 1, 2], [3])


def test_print_msg(capsys):
    keras_private.print_msg("words")
    assert capsys.readouterr().out == "words\n"


def test_whole_gradient_optimizer_sees_every_clipped_gradient_once():
    class Swapping(keras_private.WholeGradientOptimizer):
        def compute_directions(self, gradients, variables):
            assert [self.get_variable_index(variable) for variable in variables] == [0, 1]
            return list(gradients)[::-1]

        def update_step(self, direction, variable, learning_rate):
            self.assign(variable, direction)

    variables = [keras.Variable(0.0), keras.Variable(0.0)]
    gradients = [ops.convert_to_tensor(1.0), ops.convert_to_tensor(5.0)]
    Swapping(learning_rate=1.0, clipvalue=2.0).apply(gradients, variables)
    assert [float(variable.numpy()) for variable in variables] == [2, 1]
