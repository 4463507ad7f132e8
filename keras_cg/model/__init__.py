"""The wrapped model: Keras's `fit` over optimizers that evaluate the objective themselves."""
