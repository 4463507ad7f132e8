"""A proxy for a wrapped network, in attribute access, in plots and in weight files."""

from functools import partialmethod
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.trainers import trainer
from keras.src.utils.naming import to_snake_case

from keras_cg.backend import backend
from keras_cg.backend.patching import patch_mapping

__all__ = ["Functional", "ModelProxy"]

# The attributes that `compile` and `fit` set. The network's may be from an earlier run.
_TRAINING_ATTRIBUTES = {
    *("optimizer", "loss", "history", "steps_per_execution"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
}
# The private attributes that Keras's tools read from a Functional model.
_GRAPH_ATTRIBUTES = {"_nodes", "_nodes_by_depth", "_operations"}


def _delegate_property(name: str) -> property:
    def read(self: "ModelProxy") -> Any:
        return getattr(self._get_network(), name)

    def write(self: "ModelProxy", value: Any) -> None:
        if "network" in vars(self):  # Keras's constructor sets some of them first.
            setattr(self.network, name, value)

    return property(read, write, doc=f"The network's `{name}`.")


class ModelProxy(keras.Model):
    """Has the layers and the public attributes of `network`, which a subclass sets.

    Keras saves a model by walking `dir(model)`. Here that walk finds what it would on the network,
    with this model's optimizer, so either one loads the other's weights.
    """

    network: Any

    layers = _delegate_property("layers")
    operations = _delegate_property("operations")
    trainable = _delegate_property("trainable")
    input = _delegate_property("input")
    inputs = _delegate_property("inputs")
    input_dtype = _delegate_property("input_dtype")
    input_shape = _delegate_property("input_shape")
    input_spec = _delegate_property("input_spec")
    output = _delegate_property("output")
    outputs = _delegate_property("outputs")
    output_shape = _delegate_property("output_shape")
    add = _delegate_property("add")
    pop = _delegate_property("pop")
    compute_output_shape = _delegate_property("compute_output_shape")
    compute_output_spec = _delegate_property("compute_output_spec")
    _run_through_graph = _delegate_property("_run_through_graph")

    _is_jit_automatic = False

    @property
    def jit_compile(self) -> bool:
        """Unlike Keras's, it may be True under a strategy: each replica compiles its own pass."""
        return super().jit_compile

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        if value and trainer.model_supports_jit(self):
            self._jit_compile = value
        else:
            keras.Model.jit_compile.fset(self, value)

    def _resolve_auto_jit_compile(self) -> bool:
        if keras.backend.backend() != "tensorflow":
            return super()._resolve_auto_jit_compile()
        is_accelerator = not backend.Replicas(self).profile.uses_host_blas
        return is_accelerator and trainer.model_supports_jit(self)

    @property
    def may_choose_xla(self) -> bool:
        """Whether `jit_compile` was "auto", and the layers support XLA."""
        return self._is_jit_automatic and trainer.model_supports_jit(self)

    def get_compile_config(self) -> dict[str, Any]:
        """Keras would save its own resolution of "auto"."""
        config = super().get_compile_config()
        return config | {"jit_compile": "auto"} if config and self._is_jit_automatic else config

    def _make_keras_function(self, name: str, force: bool = False) -> Any:
        """Keras's own loops cannot run XLA under a strategy with several replicas."""
        uses_xla = self.jit_compile and not trainer._uses_multi_replica_tf_distribute(self)
        with patch_mapping(self.__dict__, _jit_compile=uses_xla):
            return getattr(super(), name)(force)

    make_train_function = partialmethod(_make_keras_function, "make_train_function")
    make_test_function = partialmethod(_make_keras_function, "make_test_function")
    make_predict_function = partialmethod(_make_keras_function, "make_predict_function")

    def set_network(self, network: Any) -> None:
        if isinstance(network, keras.Sequential):  # `clone_model` looks here for the input's shape.
            self._layers.extend(x for x in network._layers[:1] if x not in network.layers)
        self.network = network

    def __getattr__(self, name: str) -> Any:
        if name == self._get_nested_path():
            return self.network
        if name in _TRAINING_ATTRIBUTES or (name.startswith("_") and name not in _GRAPH_ATTRIBUTES):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self._get_network(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_proxy_attribute = (
            name.startswith("_") or name in _TRAINING_ATTRIBUTES or name in vars(self)
        )
        if (
            is_proxy_attribute
            or hasattr(type(self), name)
            or name not in self._get_network_attributes()
        ):
            super().__setattr__(name, value)
        else:
            setattr(self.network, name, value)

    def __dir__(self) -> list[str]:
        proxy_names = set(super().__dir__()) - {"network"}
        if self.__dict__.pop("_is_traversal_nested", False) or self._has_own_state():
            return [*(proxy_names - {"layers", "operations"}), self._get_nested_path()]
        network_names = {name for name in dir(self.network) if not name.startswith("_")}
        return list((proxy_names | network_names) - {"network"})

    def save_own_variables(self, store: Any) -> None:
        self.network.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        """Keras's traversal follows. In format 1 the network is this model's only layer."""
        self.__dict__["_is_traversal_nested"] = self._is_nested_in(store)
        if not self._is_traversal_nested:
            self.network.load_own_variables(store)

    def save_assets(self, directory: Any) -> None:
        if hasattr(self.network, "save_assets") and not self._has_own_state():
            self.network.save_assets(directory)

    def load_assets(self, directory: Any) -> None:
        is_nested = vars(self).get("_is_traversal_nested") or self._has_own_state()
        if hasattr(self.network, "load_assets") and not is_nested:
            self.network.load_assets(directory)

    def _obj_type(self) -> str:
        is_nested = vars(self).get("_is_traversal_nested") or self._has_own_state()
        return "Layer" if is_nested else self.network._obj_type()

    def _get_network(self) -> Any:
        if "network" not in vars(self):
            raise AttributeError("network")
        return vars(self)["network"]

    def _get_network_attributes(self) -> dict[str, Any]:
        return vars(self.network) if "network" in vars(self) else {}

    def _has_own_state(self) -> bool:
        """A subclass that saves values of its own needs the file's top level for them."""
        return type(self).save_own_variables is not ModelProxy.save_own_variables

    def _get_nested_path(self) -> str:
        return f"layers/{to_snake_case(type(vars(self).get('network')).__name__)}"

    def _is_nested_in(self, store: Any) -> bool:
        """Whether the file has the network's class one level deeper than the network itself has."""
        path, inner = [store._h5_entry_path], self.network
        while inner is not None:
            path.append(self._get_nested_path())
            same_type_layers = (x for x in inner.layers if type(x).__name__ == type(inner).__name__)
            inner = next(same_type_layers, None)
        return store.has_path("/".join(filter(None, path)))
