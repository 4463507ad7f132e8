"""The base class of domains, and the domains that operators build from others.

Every domain maps the unit cube uniformly onto a proposal set of known measure, and accepts the
proposals that belong to it. Rejection sampling from that map is exactly uniform, and the acceptance
rate gives the domain's measure.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np

from keras_cg.arguments import check
from keras_cg.data.geometry.proposals import Proposal, Proposer, propose_mixture

_MIN_ACCEPTANCE_RATE = 1e-5
_MAX_PROPOSAL_BATCH = 2**18
_EMPTY_PROPOSAL_COUNT = 2**21  # Proposals after which `_MIN_ACCEPTANCE_RATE` is enforced.


class Domain:
    """A set of points, and the sampler `domain(count, random)` that is uniform on it.

    `a | b`, `a & b` and `a - b` are the union, intersection and difference. `a * b` is the
    Cartesian product, whose points have the columns of `a` and then those of `b`.

    Attributes:
        low: The lower corner of a bounding box.
        high: Its upper corner.
        dimension: The intrinsic dimension: 2 for a disc or a face of a cube, and 1 for a circle.
    """

    low: np.ndarray
    high: np.ndarray
    dimension: int
    proposal_measure: float
    uniform_count: int  # The columns that `propose` and `propose_boundary` take.
    normal_count = 0  # The columns of `Proposal.normals`.
    returns_normals = False

    def __call__(self, count: int, random: np.random.Generator) -> Any:
        proposal = self.sample(count, lambda size: random.random((size, self.uniform_count)))
        return (proposal.points, proposal.normals) if self.returns_normals else proposal.points

    def contains(self, points: Any) -> np.ndarray:
        """Test which points lie in the domain or on its boundary.

        Args:
            points: An array of shape (points, columns).

        Returns:
            A boolean for each point. The tolerance is 1e-9 of the domain's extent.

        Raises:
            ValueError: If `points` has another shape.
        """
        points = np.asarray(points, "float64")
        is_valid = points.shape[1:] == self.low.shape
        check("points.shape", points.shape, is_valid, f"(points, {self.low.size})")
        return np.any([self.test_membership(points), *self.test_neighbors(points)], axis=0)

    @property
    def boundary(self) -> "Domain":
        """The boundary, uniform by area. That of a face is its rim."""
        return Boundary(self)

    def filter(self, predicate: Callable[[np.ndarray], Any]) -> "Domain":
        """Keep the part where `predicate` is true.

        Args:
            predicate: Maps a NumPy array of shape (points, columns) to a boolean for each point.

        Returns:
            A domain that is uniform on that part.

        Example:
            ```python
            top = Box([0, 0], [1, 1]).boundary.filter(lambda points: points[:, 1] == 1)
            ```
        """
        check("predicate", predicate, callable(predicate), "callable")
        return Filtered(self, predicate)

    def with_normals(self) -> Self:
        """Add the outward unit normals as a second array.

        Returns:
            A sampler of `(points, normals)`. The normals have the columns of the boundary's own
            space, also in a product such as `boundary.with_normals() * time_range`.

        Raises:
            ValueError: If this domain is not part of a `boundary`.
        """
        if not self.normal_count:
            raise ValueError(f"`with_normals` needs a part of a `boundary`. Received: {self!r}")
        result = copy.copy(self)
        result.returns_normals = True
        return result

    def __or__(self, other: "Domain") -> "Domain":
        return Union(self, other) if isinstance(other, Domain) else NotImplemented

    def __and__(self, other: "Domain") -> "Domain":
        return Intersection(self, other) if isinstance(other, Domain) else NotImplemented

    def __sub__(self, other: "Domain") -> "Domain":
        return Difference(self, other) if isinstance(other, Domain) else NotImplemented

    def __mul__(self, other: "Domain") -> "Domain":
        return Product(self, other) if isinstance(other, Domain) else NotImplemented

    # The methods below are internal. They have comments, so that the reference omits them.

    def propose(self, uniforms: np.ndarray) -> Proposal:
        raise NotImplementedError

    def propose_boundary(self, uniforms: np.ndarray) -> Proposal:
        raise NotImplementedError

    def compute_boundary_measure(self) -> float:
        # The measure of the set that `propose_boundary` covers.
        raise ValueError(
            f"{self!r} has no `boundary`. Take the boundary of the solid first, and then apply "
            "`filter` or a product to it."
        )

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        # Unlike `contains`, it may give either result on the boundary of a difference.
        raise NotImplementedError

    def clip(self, other: "Domain") -> "Domain":
        # A domain that equals this one near `other`, and may have a smaller proposal set.
        return self

    def get_primitives(self) -> list["Domain"]:
        # The operands of nested set operations.
        return [self]

    def get_probe_offsets(self) -> np.ndarray:
        # For each column, a distance far above rounding error and far below the extent.
        magnitude = np.maximum(abs(self.low), abs(self.high))
        return np.where(self.high > self.low, 1e-9 * (self.high - self.low) + 1e-13 * magnitude, 0)

    def test_neighbors(self, points: np.ndarray) -> Iterator[np.ndarray]:
        for offset in filter(np.any, np.diag(self.get_probe_offsets())):
            yield self.test_membership(points - offset)
            yield self.test_membership(points + offset)

    def sample(self, count: int, draw_uniforms: Callable[[int], np.ndarray]) -> Proposal:
        # The first `count` accepted proposals.
        batches: list[list[np.ndarray]] = []
        accepted_count = proposed_count = 0
        while accepted_count < count or not batches:
            is_empty = accepted_count < _MIN_ACCEPTANCE_RATE * proposed_count
            if self.dimension < 0 or (is_empty and proposed_count >= _EMPTY_PROPOSAL_COUNT):
                raise ValueError(
                    f"The domain {self!r} is empty, or nearly so: it contains {accepted_count} of "
                    f"{proposed_count} candidate points."
                )
            size = min(max(count, proposed_count, 1), _MAX_PROPOSAL_BATCH)
            proposal = self.propose(draw_uniforms(size))
            batches.append([array[proposal.is_accepted] for array in proposal])
            accepted_count += len(batches[-1][0])
            proposed_count += size
        return Proposal(*(np.concatenate(parts)[:count] for parts in zip(*batches, strict=True)))

    def _copy_attributes(self, source: "Domain") -> None:
        self.low, self.high, self.dimension = source.low, source.high, source.dimension
        self.proposal_measure, self.uniform_count = source.proposal_measure, source.uniform_count
        self.normal_count, self.returns_normals = source.normal_count, source.returns_normals


class Boundary(Domain):
    def __init__(self, solid: Domain) -> None:
        self._copy_attributes(solid)
        self.solid, self.dimension, self.normal_count = solid, solid.dimension - 1, solid.low.size
        self.proposal_measure = solid.compute_boundary_measure()

    def __repr__(self) -> str:
        return f"{self.solid!r}.boundary"

    def propose(self, uniforms: np.ndarray) -> Proposal:
        return self.solid.propose_boundary(uniforms)

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        is_inside = [self.solid.test_membership(points), *self.solid.test_neighbors(points)]
        return np.any(is_inside, axis=0) & ~np.all(is_inside, axis=0)


class Filtered(Domain):
    def __init__(self, source: Domain, predicate: Callable[[np.ndarray], Any]) -> None:
        self._copy_attributes(source)
        self.source, self.predicate = source, predicate

    def __repr__(self) -> str:
        return f"{self.source!r}.filter(...)"

    def propose(self, uniforms: np.ndarray) -> Proposal:
        proposal = self.source.propose(uniforms)
        return proposal.restrict(self._apply_predicate(proposal.points))

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        return self.source.test_membership(points) & self._apply_predicate(points)

    def _apply_predicate(self, points: np.ndarray) -> np.ndarray:
        mask = np.asarray(self.predicate(points))
        if mask.dtype != bool or mask.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"`predicate` must return a boolean for each of {len(points)} points. Received "
                f"the shape {mask.shape} and the dtype {mask.dtype}."
            )
        return mask.ravel()


class SetOperation(Domain):
    symbol: str

    def __init__(self, left: Domain, right: Domain) -> None:
        if left.low.size != right.low.size:
            raise ValueError(
                f"The operands of `{self.symbol}` must have the same number of columns. Received "
                f"{left.low.size} in {left!r} and {right.low.size} in {right!r}."
            )
        self._copy_attributes(left)
        self.left, self.right = left, right
        self.uniform_count = max(left.uniform_count, right.uniform_count)

    def __repr__(self) -> str:
        return f"({self.left!r} {self.symbol} {self.right!r})"

    def get_primitives(self) -> list[Domain]:
        return [*self.left.get_primitives(), *self.right.get_primitives()]

    def compute_boundary_measure(self) -> float:
        primitives = self.get_primitives()
        measure = sum(primitive.compute_boundary_measure() for primitive in primitives)
        free_column_count = np.count_nonzero(self.high > self.low)
        if any(primitive.dimension != free_column_count for primitive in primitives):
            raise ValueError(
                f"The `boundary` of {self!r} needs operands that span the same columns. Combine "
                "the shapes in those columns first, and add fixed columns with `*`."
            )
        return measure

    def propose_boundary(self, uniforms: np.ndarray) -> Proposal:
        # A point on a primitive's boundary is accepted if membership changes across it.
        primitives = self.get_primitives()
        (points, normals, is_accepted), owners = propose_mixture(
            [primitive.propose_boundary for primitive in primitives],
            [primitive.compute_boundary_measure() for primitive in primitives],
            uniforms,
        )
        offsets = self.get_probe_offsets() * normals
        inner, outer = points - offsets, points + offsets
        for index, primitive in enumerate(primitives[:-1]):  # A shared face has the first owner.
            is_crossed = primitive.test_membership(inner) != primitive.test_membership(outer)
            is_accepted &= ~is_crossed | (owners <= index)
        signs = self.test_membership(inner).astype(int) - self.test_membership(outer)
        return Proposal(points, signs[:, None] * normals, is_accepted & (signs != 0))


class Union(SetOperation):
    symbol = "|"

    def __init__(self, left: Domain, right: Domain) -> None:
        super().__init__(left, right)
        if left.dimension != right.dimension:
            raise ValueError(
                f"The operands of `|` must have the same dimension. Received {left.dimension} in "
                f"{left!r} and {right.dimension} in {right!r}. Give each a term of its own."
            )
        self.low, self.high = np.minimum(left.low, right.low), np.maximum(left.high, right.high)
        self.proposal_measure = left.proposal_measure + right.proposal_measure
        self.normal_count = left.normal_count if left.normal_count == right.normal_count else 0
        self.returns_normals = left.returns_normals or right.returns_normals
        if self.returns_normals and not self.normal_count:
            raise ValueError(f"Both operands of {self!r} must have normals of the same shape.")

    def propose(self, uniforms: np.ndarray) -> Proposal:
        proposal, owners = propose_mixture(
            [partial(self._propose_operand, operand) for operand in (self.left, self.right)],
            [self.left.proposal_measure, self.right.proposal_measure],
            uniforms,
        )
        return proposal.restrict((owners == 0) | ~self.left.test_membership(proposal.points))

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        return self.left.test_membership(points) | self.right.test_membership(points)

    def _propose_operand(self, operand: Domain, uniforms: np.ndarray) -> Proposal:
        proposal = operand.propose(uniforms)
        return proposal._replace(normals=proposal.normals[:, : self.normal_count])


class Intersection(SetOperation):
    symbol = "&"

    def __init__(self, left: Domain, right: Domain) -> None:
        super().__init__(left, right)
        self.left, self.right = left.clip(right), right.clip(left)
        # The smaller operand proposes, but of two boundaries the left, whose normals count.
        self._source, self._mask = sorted(
            (self.left, self.right),
            key=lambda d: (
                d.dimension,
                -d.normal_count,
                0 if d.normal_count else d.proposal_measure,
            ),
        )
        self._copy_attributes(self._source)
        self.uniform_count = max(left.uniform_count, right.uniform_count)

    def propose(self, uniforms: np.ndarray) -> Proposal:
        proposal = self._source.propose(uniforms)
        return proposal.restrict(self._mask.test_membership(proposal.points))

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        return self.left.test_membership(points) & self.right.test_membership(points)


class Difference(SetOperation):
    symbol = "-"

    def __init__(self, left: Domain, right: Domain) -> None:
        super().__init__(left, right)
        self.right = right.clip(left)

    def propose(self, uniforms: np.ndarray) -> Proposal:
        proposal = self.left.propose(uniforms)
        return proposal.restrict(~self.right.test_membership(proposal.points))

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        return self.left.test_membership(points) & ~self.right.test_membership(points)


class Product(Domain):
    def __init__(self, left: Domain, right: Domain) -> None:
        self.left, self.right = left, right
        self.low, self.high = np.r_[left.low, right.low], np.r_[left.high, right.high]
        is_empty = min(left.dimension, right.dimension) < 0
        self.dimension = -1 if is_empty else left.dimension + right.dimension
        self.proposal_measure = left.proposal_measure * right.proposal_measure
        self.uniform_count = left.uniform_count + right.uniform_count
        self.normal_count = left.normal_count + right.normal_count
        self.returns_normals = left.returns_normals or right.returns_normals

    def __repr__(self) -> str:
        return f"({self.left!r} * {self.right!r})"

    def propose(self, uniforms: np.ndarray) -> Proposal:
        return self._join(self.left.propose, self.right.propose, uniforms)

    def compute_boundary_measure(self) -> float:
        return sum(self._compute_side_measures())

    def propose_boundary(self, uniforms: np.ndarray) -> Proposal:
        # ∂(A × B) = (∂A × B) ∪ (A × ∂B)
        def pad_normals(domain: Domain) -> Proposer:
            def propose(uniforms: np.ndarray) -> Proposal:
                proposal = domain.propose(uniforms)
                return proposal._replace(normals=np.zeros_like(proposal.points))

            return propose

        sides: list[Proposer] = [
            lambda u: self._join(self.left.propose_boundary, pad_normals(self.right), u),
            lambda u: self._join(pad_normals(self.left), self.right.propose_boundary, u),
        ]
        return propose_mixture(sides, self._compute_side_measures(), uniforms)[0]

    def test_membership(self, points: np.ndarray) -> np.ndarray:
        left, right = np.hsplit(points, [self.left.low.size])
        return self.left.test_membership(left) & self.right.test_membership(right)

    def _compute_side_measures(self) -> list[float]:
        return [
            self.left.compute_boundary_measure() * self.right.proposal_measure,
            self.left.proposal_measure * self.right.compute_boundary_measure(),
        ]

    def _join(self, left: Proposer, right: Proposer, uniforms: np.ndarray) -> Proposal:
        a, b = left(uniforms), right(uniforms[:, self.left.uniform_count :])
        points, normals = np.hstack([a.points, b.points]), np.hstack([a.normals, b.normals])
        return Proposal(points, normals, a.is_accepted & b.is_accepted)
