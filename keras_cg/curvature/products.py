"""Products of the objective's curvature with vectors, over all terms, chunks and replicas."""

import math
from functools import partial

import numpy as np

from keras_cg.backend import backend
from keras_cg.backend.protocol import Tensor
from keras_cg.curvature import routes
from keras_cg.data.subset import Chunk
from keras_cg.distributed.passes import ChunkIndex
from keras_cg.network.network import ModelState
from keras_cg.numerics.vectors import HOST, Vector, convert_like
from keras_cg.objective.point import Point
from keras_cg.objective.term_point import TermPoint


class Products:
    """Compiles the products of one objective on first use, and caches them.

    Args:
        kind: "gauss_newton" or "hessian".
        route: "auto", or one of `routes.ROUTES`.
    """

    def __init__(self, kind: str = "gauss_newton", route: str = "auto") -> None:
        self._kind, self._route = kind, route
        self._compiled: list[routes.Product] = []

    def at(self, point: Point) -> "Curvature":
        """The curvature at a point of the objective."""
        self._compiled = self._compiled or [self._choose_product(part) for part in point.parts]
        return Curvature(point, self._compiled)

    def _choose_product(self, part: TermPoint) -> routes.Product:
        term = part.term

        def run_product(product: routes.Product) -> None:
            ones = term.vectors.fill_like(part.weights, 1.0)
            _TermCurvature(part.select_chunk(0), product, 0).multiply(ones)

        return routes.choose_product(
            partial(routes.Product, term.network, self._kind, mode=term.mode),
            routes.get_candidate_routes(term.traits) if self._route == "auto" else (self._route,),
            lambda: routes.TangentCheck(term.network, term.traits, *term.probe),
            run_product,
            part.raise_real_error,
        )


class Curvature:
    """The operator v ↦ Gv at a point."""

    def __init__(self, point: Point, products: list[routes.Product]) -> None:
        self._point, self.route = point, products[0].route
        self._is_half = any(part.term.is_half for part in point.parts)
        replicas = point.objective.replicas
        cache_bytes = replicas.profile.get_cache_bytes(len(replicas.local)) // len(products)
        self._terms = [
            _TermCurvature(part, product, cache_bytes)
            for part, product in zip(point.parts, products, strict=True)
        ]

    def __call__(self, v: Vector) -> Vector:
        """Gv for a NumPy array or a vector of the point's space, of any magnitude."""
        space = HOST if isinstance(v, np.ndarray) else self._point.space
        largest = space.compute_max_abs(v)
        if largest == 0 or not math.isfinite(largest):
            return space.combine((0.0, v))
        size = 2.0 ** math.ceil(math.log2(largest))
        product = self._multiply(self._point.space.convert(space.combine((1 / size, v))))
        return space.combine((size, convert_like(product, v)))

    def multiply(self, v: Vector) -> Vector:
        """Gv for a vector of the point's space whose length is near 1."""
        # In float16, the entries of a long vector of unit length would underflow.
        return self(v) if self._is_half else self._multiply(v)

    def _multiply(self, v: Vector) -> Vector:
        point = self._point
        total, *others = (term.multiply(v) for term in self._terms)
        if others:
            total = point.space.combine(*((1.0, part) for part in (total, *others)), donate=True)
        return point.objective.penalty.add_product(total, point.weight_vector, v)


class _TermCurvature:
    """One term's product. It caches the chunks' activations, up to `cache_bytes`."""

    def __init__(self, part: TermPoint, product: routes.Product, cache_bytes: int) -> None:
        self._part, self._product = part, product
        local = part.term.replicas.local
        self._cache: dict[tuple[int, int], list[Tensor]] = {}
        self._remaining_bytes = dict.fromkeys(local, cache_bytes // len(local))
        # θ on each replica, split by variable once, since a slice is a copy in every product.
        self._parameters = {}
        if part.term.vectors.is_on_device:
            shapes = tuple(tuple(variable.shape) for variable in part.term.layout.variables)
            self._parameters = part.term.passes.put(part.term.vectors.split(part.weights, shapes))

    def multiply(self, v: Vector) -> Vector:
        term = self._part.term
        copies = term.passes.put(term.vectors.to_tensor(v))

        def multiply_chunk(index: ChunkIndex, model_state: ModelState, chunk: Chunk) -> Tensor:
            key = id(model_state), index.position
            if self._parameters:
                model_state = model_state._replace(theta=self._parameters[index.replica])
            arguments = model_state, chunk, copies[index.replica]
            activations = self._cache.get(key)
            if activations is None:
                activations = self._product.prepare(*arguments)
                self._remaining_bytes[index.replica] -= sum(map(backend.get_byte_size, activations))
                if self._remaining_bytes[index.replica] >= 0:
                    self._cache[key] = activations
            return self._product.finish(activations, *arguments)

        # A loss scale that already makes the sum a mean saves a pass over the result.
        loss_scale = 1.0 if term.is_half else 1 / self._part.subset.size
        total, divisor = self._part.reduce_sum(multiply_chunk, term.layout.size, True, loss_scale)
        return term.vectors.combine((1 / divisor, total), donate=True) if term.is_half else total
