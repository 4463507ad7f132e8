"""A Keras model around the user's network, whose `train_step` can evaluate the objective."""

import contextlib
import dataclasses
import inspect
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_cg import notices
from keras_cg.backend import backend, keras_private, losses, require_support
from keras_cg.backend.model_proxy import Functional, ModelProxy
from keras_cg.backend.patching import use_floatx
from keras_cg.data.examples import Examples, flatten_arrays, get_batch_signature
from keras_cg.data.sources import Source, explain_unreadable
from keras_cg.distributed.workers import Workers
from keras_cg.files import replace_atomically
from keras_cg.model import full_data, mini_batches, training
from keras_cg.model.evaluation import Evaluation
from keras_cg.model.prediction import Prediction
from keras_cg.model.preprocessing import apply_task_method
from keras_cg.model.training import needs_objective
from keras_cg.network.weights import get_model_dtype
from keras_cg.objective.objective import Objective


def wrap(network: keras.Model) -> "Wrapped":
    """Make `network` trainable by `NewtonCG`, `LBFGS` and conjugate gradient with a line search.

    Args:
        network: A Keras model, built or not. A model that is already wrapped is returned as it is.

    Returns:
        A model with the network's layers, attributes and weight files, whose `network` attribute
        is the network itself. Any other optimizer trains it as it would the network.

    Raises:
        TypeError: If `network` is not a `keras.Model`.
        NotImplementedError: If Keras's backend is neither TensorFlow nor JAX.

    Example:
        ```python
        model = keras_cg.wrap(network)
        model.compile(optimizer=keras_cg.NewtonCG(), loss="mse")
        model.fit(x, y, epochs=30)
        ```
    """
    return network if isinstance(network, Wrapped) else Wrapped(network)


@dataclasses.dataclass
class _Compiled:
    """Holds compiled passes outside Keras's attribute tracking and saving."""

    objective: Objective | None = None
    signature: Any = None
    evaluations: dict[Any, Evaluation] = dataclasses.field(default_factory=dict)
    split_step: mini_batches.SplitStep | None = None
    prediction: Prediction | None = None
    workers: Workers | None = None


@keras.saving.register_keras_serializable(package="keras_cg")
class Wrapped(ModelProxy):
    """What `wrap` returns.

    Attributes:
        network: The original model. Its own file loads without this package.
        stop_reason: Why the latest `fit` ended. It starts with "converged", "stalled",
            "non-finite", "finished", "stopped" or "interrupted".
    """

    is_wrapper = True

    def __new__(cls, network: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Keras's tools, such as `plot_model`, dispatch on a model's class."""
        if cls is Wrapped and isinstance(network, keras.Sequential):
            return keras.Model.__new__(WrappedSequential)
        if cls is Wrapped and isinstance(network, Functional):
            return keras.Model.__new__(WrappedFunctional)
        return keras.Model.__new__(cls)

    def __init__(self, network: keras.Model, **kwargs: Any) -> None:
        require_support()
        if not isinstance(network, keras.Model):
            raise TypeError(f"`wrap` takes a `keras.Model`. Received: {network!r}")
        with backend.Replicas(network).scope():  # The wrapper takes the network's strategy.
            options = {"name": network.name, "dtype": network.dtype_policy, **kwargs}
            keras.Model.__init__(self, **options)
        self.set_network(network)
        self.stop_reason: str | None = None
        self._compiled = _Compiled()

    @property
    def built(self) -> bool:
        return "network" in vars(self) and self.network.built

    @built.setter
    def built(self, value: bool) -> None:
        """Ignored: `built` is delegated to the network."""

    def build(self, input_shape: Any) -> None:
        if not self.network.built:
            self.network.build_from_config({"input_shape": input_shape})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The network casts, checks and masks its inputs, and builds itself."""
        return self.network(*args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return keras_private.call(self.network, inputs, training)

    @apply_task_method
    def compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        optimizer = keras.optimizers.get(optimizer)
        if needs_objective(getattr(optimizer, "inner_optimizer", None)):
            # Loss scaling is unnecessary: the optimizer scales float16 derivatives itself.
            optimizer = optimizer.inner_optimizer
        options = inspect.signature(super().compile).bind(optimizer, *args, **kwargs).arguments
        if needs_objective(optimizer):
            self._check_compilable(type(optimizer).__name__)
            options["auto_scale_loss"] = False
            optimizer.has_wrapped_model = True
        with use_floatx(self._get_dtype()):
            super().compile(**options)
        self._is_jit_automatic = options.get("jit_compile", "auto") == "auto"
        if needs_objective(optimizer):
            losses.weigh_flat_outputs(self)
        self._compiled = _Compiled()

    @apply_task_method
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`. For steps on all the data, `batch_size` is the chunk size."""
        arguments = _bind_arguments(super().fit, args, kwargs)
        if self._uses_keras_trainer(arguments["x"], arguments["y"]):
            self.stop_reason = None
            with use_floatx(self._get_dtype()):
                history = super().fit(*args, **kwargs)
            self.stop_reason = training.get_stop_reason(self)
            return history
        with notices.route_notices(
            keras_private.print_msg if arguments["verbose"] else lambda _: None
        ):
            return training.fit(self, **arguments)

    def train_step(self, *args: Any) -> Any:
        """Run one full step on the data. It has Python control flow, so call it eagerly."""
        if not self.compiled:
            raise ValueError("You must call `compile()` before `train_step()`.")
        if not needs_objective(self.optimizer):
            return self._create_compiled_copy().train_step(*args)
        (data,) = args
        return full_data.run_step(
            self, self.create_source(*keras.utils.unpack_x_y_sample_weight(data))
        )

    @apply_task_method
    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        if self._uses_keras_trainer(x, y):
            with use_floatx(self._get_dtype()):
                return super().train_on_batch(x, y, sample_weight, class_weight, return_dict)
        if not needs_objective(self.optimizer):
            options = {"class_weight": class_weight, "batch_size": _count_examples(x)}
            logs = mini_batches.run_step(self, self.create_source(x, y, sample_weight, **options))
            return logs if return_dict else keras_private.flatten_logs(self, logs)
        source = self.create_source(x, y, sample_weight, class_weight=class_weight)
        logs = full_data.run_step(self, source)
        if return_dict:
            return logs
        # The built metrics determine the order of the returned list.
        self.get_evaluation().build(next(source.iterate_batches()))
        return keras_private.flatten_logs(self, training.remove_step_logs(logs))

    @apply_task_method
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(*args, **kwargs)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _bind_arguments(super().evaluate, args, kwargs)
        data = arguments["x"], arguments["y"]
        if not (keras_private.is_validating(kwargs) or self._uses_keras_trainer(*data)):
            return training.evaluate(self, **arguments)
        with use_floatx(self._get_dtype()):
            return super().evaluate(*args, **kwargs)

    @apply_task_method
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._predict(*args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _bind_arguments(super().predict, args, kwargs)
        if self._is_distributed(arguments["x"]):
            return training.predict(self, **arguments)
        with use_floatx(self._get_dtype()):
            return super().predict(*args, **kwargs)

    @apply_task_method
    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        if self._is_distributed(x, y):
            return self._evaluate(
                x, y, _count_examples(x), 0, sample_weight, return_dict=return_dict
            )
        return super().test_on_batch(x, y, sample_weight, return_dict)

    @apply_task_method
    def predict_on_batch(self, x: Any) -> Any:
        if self._is_distributed(x):
            return self._predict(x, _count_examples(x), verbose=0)
        return super().predict_on_batch(x)

    # These methods delegate to any overrides in the network's class.

    def test_step(self, *args: Any) -> Any:
        return self._create_compiled_copy().test_step(*args)

    def predict_step(self, *args: Any) -> Any:
        return self._create_compiled_copy().predict_step(*args)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        return keras_private.compute_loss(
            self._create_compiled_copy(), x, y, y_pred, sample_weight, training
        )

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self._create_compiled_copy().compute_metrics(x, y, y_pred, sample_weight)

    @property
    def metrics(self) -> list[Any]:
        return self._create_compiled_copy().metrics

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self.network.summary(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> None:
        self.network.export(*args, **kwargs)

    # Saves are atomic: a process killed during one leaves the previous file intact.

    def save(self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any) -> Any:
        with self._write_atomically(filepath, overwrite and zipped is not False) as path:
            return super().save(path, overwrite, zipped, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: Any = None
    ) -> Any:
        with self._write_atomically(filepath, overwrite and max_shard_size is None) as path:
            return super().save_weights(path, overwrite, max_shard_size)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "network": keras.saving.serialize_keras_object(self.network)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Wrapped":
        return cls(keras.saving.deserialize_keras_object(config["network"]), name=config["name"])

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    def create_source(self, *data: Any, **options: Any) -> Source:
        return Source(*data, dtype=self._get_dtype(), workers=self.get_workers(), **options)

    def get_objective(self, examples: Examples) -> Objective:
        """Return the objective on `examples`, cached while the trainable variables are the same."""
        compiled = self._compiled
        if (
            compiled.objective is not None
            and compiled.signature == self._compute_signature(examples)
            and compiled.objective.terms[0].is_valid_for(examples)
        ):
            compiled.objective.set_examples(examples)
            return compiled.objective
        compiled.objective = Objective.from_model(self, examples)
        compiled.signature = self._compute_signature(examples)
        if not self.optimizer.built:
            with compiled.objective.replicas.scope():
                self.optimizer.build(self.trainable_variables)
        return compiled.objective

    def get_evaluation(self) -> Evaluation:
        evaluations, key = self._compiled.evaluations, (self.run_eagerly, self.jit_compile)
        if key not in evaluations:
            evaluations[key] = Evaluation(self, self._get_dtype())
        return evaluations[key]

    def get_split_step(self) -> mini_batches.SplitStep:
        self._compiled.split_step = self._compiled.split_step or mini_batches.SplitStep(self)
        return self._compiled.split_step

    def get_prediction(self) -> Prediction:
        self._compiled.prediction = self._compiled.prediction or Prediction(self, self._get_dtype())
        return self._compiled.prediction

    def get_workers(self) -> Workers:
        self._compiled.workers = self._compiled.workers or Workers(backend.Replicas(self))
        return self._compiled.workers

    def _write_atomically(
        self, filepath: Any, is_one_file: bool
    ) -> contextlib.AbstractContextManager[Any]:
        path = Path(str(filepath)).resolve()
        if is_one_file and path.suffix in (".keras", ".h5") and "://" not in str(filepath):
            return replace_atomically(path, self.get_workers().index)
        return contextlib.nullcontext(filepath)

    def _is_distributed(self, x: Any, y: Any = None) -> bool:
        """Whether a `tf.distribute` strategy has replicas, and the data can be sharded."""
        strategy = getattr(self, "distribute_strategy", None)
        return getattr(strategy, "num_replicas_in_sync", 1) > 1 and not explain_unreadable(x, y)

    def _uses_keras_trainer(self, x: Any, y: Any) -> bool:
        if not self.compiled:
            return True  # Keras raises the "must call `compile()`" error.
        return not (needs_objective(self.optimizer) or self._is_distributed(x, y))

    def _compute_signature(self, examples: Examples) -> Any:
        trainable_ids = list(map(id, self.trainable_variables))
        trainable_flags = [layer.trainable for layer in keras_private.get_all_layers(self.network)]
        return (
            trainable_ids,
            trainable_flags,
            get_batch_signature(examples.read_first(1)),
            self.run_eagerly,
            self.jit_compile,
        )

    def _create_compiled_copy(self) -> keras.Model:
        return keras_private.create_compiled_copy(self.network, self)

    def _get_dtype(self) -> str:
        return get_model_dtype(self.network)

    def _check_compilable(self, optimizer: str) -> None:
        if type(self.network).train_step is not keras.Model.train_step:
            raise ValueError(
                f"{type(self.network).__name__} has its own `train_step`, which {optimizer} would "
                "bypass: it needs the loss as a function of the weights. Remove `train_step`, and "
                "return each residual from `call` as an output with zero targets (best), or "
                "override `compute_loss`:\n\n"
                "    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):\n"
                "        return super().compute_loss(x, y, y_pred, sample_weight) + my_term(x)\n"
                "\nA model that must keep its `train_step`, such as a VAE or a GAN, can be trained "
                "without `wrap`: compile the plain model with "
                '`keras_cg.RCG(learning_rate, preconditioner="kronecker")`.'
            )


@keras.saving.register_keras_serializable(package="keras_cg")
class WrappedSequential(Wrapped, keras.Sequential):
    """What `wrap` returns for a Sequential model."""


@keras.saving.register_keras_serializable(package="keras_cg")
class WrappedFunctional(Wrapped, Functional):
    """What `wrap` returns for a Functional model."""


def _count_examples(x: Any) -> int:
    return np.shape(flatten_arrays(x)[0])[0]


def _bind_arguments(method: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    arguments = inspect.signature(method).bind(*args, **kwargs)
    arguments.apply_defaults()
    return arguments.arguments
