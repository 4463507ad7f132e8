"""Derivatives, compilation and replicas: all that differs between TensorFlow and JAX.

Each subpackage meets the protocol `Backend`. Only the one that Keras runs on is imported.
"""

from typing import Any, cast

import keras

from keras_cg.backend.protocol import Backend

SUPPORTED = ("tensorflow", "jax")


def require_support() -> None:
    name = keras.backend.backend()
    if name not in SUPPORTED:
        raise NotImplementedError(
            f"On Keras's {name} backend keras-cg offers only the mini-batch conjugate-gradient "
            "optimizers, such as `keras_cg.RCG`, on a plain model. Everything else, `wrap` "
            f"included, needs KERAS_BACKEND set to one of: {', '.join(SUPPORTED)}."
        )


class _Unsupported:
    def __getattr__(self, name: str) -> Any:
        require_support()


def _load() -> Backend:
    if keras.backend.backend() == "tensorflow":
        from keras_cg.backend import tensorflow

        return tensorflow
    if keras.backend.backend() == "jax":
        from keras_cg.backend import jax

        return jax
    return cast(Backend, _Unsupported())


backend = _load()
