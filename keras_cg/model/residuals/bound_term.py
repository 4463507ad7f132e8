"""A term bound to a network: validated, and as a Keras model that an objective can take."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_cg.backend import backend
from keras_cg.backend.layers import Scope
from keras_cg.backend.protocol import Tensor
from keras_cg.data.examples import Block, Examples
from keras_cg.data.geometry.domain import Domain
from keras_cg.data.geometry.quadrature import create_quadrature_rule
from keras_cg.model.residuals.terms import AnyTerm, IntegralTerm
from keras_cg.network.derivatives import skip_derivatives

Points = list[np.ndarray]  # The arguments of a term's function, with a row for each point.

_PROBE_ROWS = 13
_QUADRATURE_NODES = 2048


class BoundTerm:
    """A term with its name and its network. The constructor validates it on a few points.

    Attributes:
        arrays: Its points, or None if it has a sampler.
        is_data: Whether the user gave arrays, which may hold noisy measurements.
        sample: A few hundred of its points.
        width: The number of residuals at a point.
        dimension: The intrinsic dimension of its points.
    """

    def __init__(self, name: str, term: AnyTerm, network: Any, dtype: str) -> None:
        self.name, self.network, self.dtype = name, network, dtype
        self.weight, self.is_data = float(term.weight), not callable(term.points)
        self._function, self._sampler = term.function, term.points
        with self._prefix_errors():
            self.arrays = self._parse_points(term.points) if self.is_data else None
        self.sample = self.draw(256, np.random.default_rng(0))
        self.dimension = _get_dimension(term.points, self.sample[0])
        with self._prefix_errors():
            self.width = self._find_width()
            self._validate()
            if isinstance(term, IntegralTerm):
                self._function, self.arrays = self._create_integral(term), [np.zeros((1, 1), dtype)]

    @property
    def is_measured(self) -> bool:
        """Whether it has arrays whose points span a line at least."""
        return self.is_data and self.dimension > 0

    @property
    def argument_count(self) -> int:
        return len(self.arrays or self.sample)

    def draw(self, count: int, random: np.random.Generator) -> Points:
        """Draw points from the sampler, or rows of the arrays with replacement."""
        if self.arrays is not None:
            rows = random.integers(len(self.arrays[0]), size=count)
            return [array[rows] for array in self.arrays]
        with self._prefix_errors():
            points = self._parse_points(self._sampler(count, random))
            if len(points[0]) != count:
                raise ValueError(
                    f"its sampler must return a row for each of {count} points, and returned "
                    f"the shape {points[0].shape}."
                )
        return points

    def create_examples(
        self, points: Points, weights: np.ndarray, chunk_size: int | None
    ) -> Examples:
        """Examples on which the term's model has the loss Σ weights × a point's mean square."""
        weights = weights.astype(self.dtype)

        def read_rows(rows: np.ndarray) -> Any:
            zeros = np.zeros((len(rows), self.width), self.dtype)
            return [array[rows] for array in points], zeros, weights[rows]

        return Examples([Block(len(weights), read_rows)], chunk_size)

    def compute_residuals(self, arrays: list[Tensor]) -> Tensor:
        """The residuals, with the shape (points, width)."""
        return self._concatenate(self._call_function(arrays))

    def _call_function(self, arrays: list[Tensor]) -> list[Tensor]:
        return keras.tree.flatten(self._function(self.network, *arrays))

    def _concatenate(self, results: list[Tensor]) -> Tensor:
        parts = [ops.reshape(r, (-1, math.prod(r.shape[1:]))) for r in results]
        parts = [ops.cast(part, self.dtype) for part in parts]
        return ops.concatenate(parts, axis=1) if parts[1:] else parts[0]

    def _create_integral(self, term: IntegralTerm) -> Callable[[Any, Tensor], Tensor]:
        """A function of one placeholder point, whose residuals are the integral less the target."""
        if np.size(term.target) not in (1, self.width):
            raise ValueError(
                f"`target` must be a number, or one for each of the integrand's {self.width} "
                f"columns. Received: target={term.target!r}"
            )
        nodes, weights = create_quadrature_rule(term.domain, _QUADRATURE_NODES)

        def compute_integral_residuals(network: Any, placeholder: Tensor) -> Tensor:
            factors, target = self._to_tensors([weights[:, None], np.array(term.target, "float64")])
            results = keras.tree.flatten(term.function(network, *self._to_tensors(nodes)))
            return placeholder + (ops.sum(factors * self._concatenate(results), axis=0) - target)

        return compute_integral_residuals

    def _parse_points(self, points: Any) -> Points:
        arrays = [np.asarray(part) for part in (points if isinstance(points, tuple) else (points,))]
        shapes = [array.shape for array in arrays]
        if not arrays or not all(shape and 0 < shape[0] == shapes[0][0] for shape in shapes):
            raise ValueError(
                "its points must be an array, or a tuple of arrays, with a row for each of one or "
                f"more points. Received the shapes {shapes}."
            )
        for array in arrays:
            if array.dtype.kind not in "biuf":
                raise ValueError(f"its points must be numbers. Received the dtype {array.dtype}.")
            if not np.isfinite(array).all():
                row = np.argwhere(~np.isfinite(array))[0, 0]
                raise ValueError(f"its points hold a NaN or an infinity, in row {row}.")
        return [array.astype(self.dtype) for array in arrays]

    def _to_tensors(self, points: Points) -> list[Tensor]:
        return [ops.convert_to_tensor(array.astype(self.dtype), self.dtype) for array in points]

    def _take_rows(self, rows: Any) -> list[Tensor]:
        return self._to_tensors([array[rows] for array in self.sample])

    def _find_width(self) -> int:
        def get_row_shapes(count: int) -> list[tuple[int, ...]]:
            with skip_derivatives():  # They have the value's shape, and are slow eagerly.
                results = self._call_function(self._take_rows(slice(count)))
            shapes = [tuple(np.shape(result)) for result in results]
            if not shapes or not all(shape[:1] == (count,) and all(shape) for shape in shapes):
                raise ValueError(
                    f"its function must return a row of residuals for each point. For {count} "
                    f"points it returned the shapes {shapes}. To constrain a sum or a mean over "
                    "points, return the integrand and use `IntegralTerm`."
                )
            return [shape[1:] for shape in shapes]

        shapes = get_row_shapes(_PROBE_ROWS)
        if any(_PROBE_ROWS in s for s in shapes) and get_row_shapes(_PROBE_ROWS - 1) != shapes:
            raise ValueError(
                f"for {_PROBE_ROWS} points its residuals have the shape "
                f"{(_PROBE_ROWS, *max(shapes))}, which pairs each point with every other. A column "
                "(n, 1) was broadcast with a vector (n,): write `p[:, :1]` for `p[:, 0]`, and give "
                "measurements the shape (n, 1)."
            )
        return sum(map(math.prod, shapes))

    def _validate(self) -> None:
        """Refuse residuals that depend on no trainable weight, or on other points."""
        variables, random = self.network.trainable_variables, np.random.default_rng(0)
        # Perturbed, because zero initial weights can hide part of a network.
        weights, other_weights = (
            [ops.convert_to_tensor(_perturb(v.numpy(), random), v.dtype) for v in variables]
            for _ in range(2)
        )

        def compute_residuals(weights: list[Tensor], arrays: list[Tensor]) -> Tensor:
            with Scope(list(zip(variables, weights, strict=True))):
                return self.compute_residuals(arrays)

        def evaluate(weights: list[Tensor], rows: Any = slice(_PROBE_ROWS)) -> np.ndarray:
            return backend.to_numpy(compiled(weights, self._take_rows(rows)))

        try:  # One trace costs less than eager derivatives.
            compiled = backend.Compiled(compute_residuals, "graph")
            residuals = evaluate(weights)
        except Exception:  # The function needs values, or else raises its own error again.
            compiled = backend.Compiled(compute_residuals, "eager")
            residuals = evaluate(weights)
        is_precise = all(variable.dtype == "float64" for variable in variables)
        tolerance = (1e-10 if is_precise else 1e-4) * np.linalg.norm(residuals)

        # All zeros may come from an inequality that holds at these weights.
        is_constant = residuals.any() and np.array_equal(residuals, evaluate(other_weights))
        if not variables or is_constant:
            raise ValueError(
                "no trainable weight of the network changes its residuals. Compute them from the "
                "function's first argument, and keep trainable constants in the network."
            )
        for row in (0, _PROBE_ROWS - 1):
            repeated = evaluate(weights, np.full(_PROBE_ROWS, row))
            if np.linalg.norm(repeated - residuals[row], axis=1).max() > tolerance:
                raise ValueError(
                    "the residuals at a point depend on the other points, so the loss would depend "
                    "on the chunk size. To constrain a sum or a mean over points, return the "
                    "integrand and use `IntegralTerm(function, domain, target)`."
                )

    @contextlib.contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ValueError(f"In term '{self.name}': {error}") from error


class TermModel(keras.Model):
    """Maps the points of some terms to their residuals. Its weights are the network's."""

    differentiates_inputs = True  # Its gradient needs kernels with second derivatives.

    def __init__(self, terms: list[BoundTerm], name: str) -> None:
        super().__init__(name=name, dtype=terms[0].dtype)
        self.network = terms[0].network
        self._functions = tuple((term.compute_residuals, term.argument_count) for term in terms)
        self.built = True

    def call(self, arrays: list[Tensor]) -> Any:
        # Frozen layers that run before a trainable weight is read would have their outputs cached,
        # and cached outputs have no derivatives in the points.
        ops.convert_to_tensor(self.network.trainable_variables[0].value)
        remaining = iter(arrays)
        results = [f([next(remaining) for _ in range(count)]) for f, count in self._functions]
        return results if results[1:] else results[0]


def _get_dimension(sampler: Any, points: np.ndarray) -> int:
    if isinstance(sampler, Domain):
        return sampler.dimension
    # A point on a face has one coordinate at a bound, whichever face it lies on.
    points = points.reshape(len(points), -1)
    is_inside = (points.min(axis=0) < points) & (points < points.max(axis=0))
    return round(is_inside.sum(axis=1).mean())


def _perturb(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return value + 0.1 * random.normal(size=value.shape) * np.where(value == 0, 1, value)
