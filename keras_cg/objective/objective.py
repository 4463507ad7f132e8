"""The objective: a sum of terms, each a mean over its own examples, and the weights' penalties."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_cg.backend import backend, require_support
from keras_cg.data.examples import Examples
from keras_cg.distributed.passes import Passes
from keras_cg.network.layer_scaling import LayerScaling
from keras_cg.network.network import get_execution_mode
from keras_cg.objective.constraints import Constraints
from keras_cg.objective.penalty import Penalty
from keras_cg.objective.term import DataTerm
from keras_cg.objective.variables import TrainableVariables


class Objective:
    """f(θ) = Σ terms + penalty, subject to constraints. A `Point` evaluates it.

    Args:
        terms: For each term a compiled model and its examples. All have the same variables.
        is_resampled: Whether the examples are resampled every few steps, with a sample size
            small enough for a direct solve.
    """

    def __init__(self, terms: Sequence[tuple[Any, Examples]], is_resampled: bool = False) -> None:
        require_support()
        self.is_resampled = is_resampled
        self.mode = get_execution_mode(terms[0][0])
        self.may_choose_xla: bool = getattr(terms[0][0], "may_choose_xla", False)
        self.replicas = backend.Replicas(terms[0][0])
        self.passes = Passes(self.replicas, self.mode)
        self.terms = [DataTerm(model, examples, self.passes) for model, examples in terms]
        if not any(term.traits.is_reached for term in self.terms):
            raise ValueError(
                "No gradients provided for any variable: the loss depends on no trainable weight, "
                "or only through `stop_gradient` or an op such as `round` or `argmax`."
            )

        network = self.terms[0].network
        self.layout, self.dtype, self.non_trainable = (
            network.layout,
            network.dtype,
            network.non_trainable,
        )
        self.vectors = self.terms[0].vectors
        self.epsilon = max(term.epsilon for term in self.terms)
        self._compile_weight_terms()

    def _compile_weight_terms(self) -> None:
        self.penalty = Penalty(
            self.layout, self.vectors, self.mode, not self.terms[0].network.has_custom_loss
        )
        self.constraints = Constraints(self.layout, self.vectors, self.mode)
        self.trainable = TrainableVariables(self.layout, self.vectors, self.replicas)

    def set_scalings(self, scalings: tuple[LayerScaling, ...]) -> None:
        """Change the coordinates of θ. Every earlier `Point` and trace becomes invalid."""
        if [s.key for s in scalings] == [s.key for s in self.layout.scalings]:
            return
        for term in self.terms:
            term.layout.scalings = scalings
            term.compile_passes()
        previous = self.penalty
        self._compile_weight_terms()
        self.penalty.l2, self.penalty.is_l2_standardized = previous.l2, previous.is_l2_standardized

    @classmethod
    def from_model(cls, model: Any, examples: Examples) -> Self:
        """An ordinary model's objective, which has one term."""
        return cls([(model, examples)])

    @property
    def size(self) -> int:
        """The number of examples."""
        return sum(term.examples.size for term in self.terms)

    @property
    def is_random(self) -> bool:
        return any(term.is_random for term in self.terms)

    @property
    def couples_examples(self) -> bool:
        return any(term.traits.couples_examples for term in self.terms)

    def set_examples(self, *examples: Examples) -> None:
        """Give each term new examples. The compiled passes stay."""
        for term, term_examples in zip(self.terms, examples, strict=True):
            term.set_examples(term_examples)

    def release(self) -> None:
        """Release the data, which may be gigabytes on disk."""
        self.set_examples(*(term.examples.create_stub() for term in self.terms))
        for term in self.terms:
            term.set_coupled_batch_size(None)

    def read_feasible_weights(self, dtype: str = "float64") -> np.ndarray:
        """The model's weights, projected if they break a constraint by more than rounding."""
        return self.constraints.make_feasible(self.layout.read(dtype)).astype(dtype, copy=False)
