"""The compiled terms of one problem: as an objective, and for evaluation on fresh points."""

from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_cg.backend import backend, keras_private
from keras_cg.backend.patching import use_floatx
from keras_cg.data.examples import Examples
from keras_cg.data.geometry.domain import Domain
from keras_cg.data.geometry.quadrature import draw_sobol_points
from keras_cg.data.subset import Subset
from keras_cg.model.evaluation import Logs
from keras_cg.model.residuals.balance import compute_factors, is_balancing
from keras_cg.model.residuals.bound_term import BoundTerm, Points, TermModel
from keras_cg.model.residuals.causal import TimeAxis, find_time_axis
from keras_cg.model.residuals.collocation import PointBudget, round_up
from keras_cg.model.residuals.initialization import has_default_weights, initialize_input_layers
from keras_cg.model.residuals.plan import Plan
from keras_cg.model.residuals.pool import Pool, PoolKernels
from keras_cg.model.training import needs_objective
from keras_cg.model.wrapper import wrap
from keras_cg.objective.objective import Objective
from keras_cg.objective.point import Point

_PERTURBATION = 1e-3  # The standard deviation of the weight change that measures sensitivity.
_PENALTY = "weight penalty"  # Its key among the terms' losses.


class Evaluator:
    """The compiled functions of one problem, under one `compile`."""

    def __init__(self, problem: Any, terms: list[BoundTerm]) -> None:
        self.terms, self._problem = terms, problem
        self.variable_ids = list(map(id, problem.trainable_variables))
        samplers = {t.name: problem.terms[t.name].points for t in terms if t.arrays is None}
        self._domains = {name: s for name, s in samplers.items() if isinstance(s, Domain)}
        self.budget = PointBudget(terms, backend.Replicas(problem).profile)
        self.objective = self.create_objective(self._draw_examples(64))
        for term in self.objective.terms:
            if not term.traits.is_reached:
                raise ValueError(
                    f"In term '{term.name}': no trainable weight has a gradient in it."
                )
        self._kernels = PoolKernels(self.objective.replicas, self.objective.mode, terms[0].dtype)

    def initialize_network(self, random: np.random.Generator) -> None:
        """Adapt untrained input layers to the domain. With measurements they stay smooth."""
        layers = keras_private.get_all_layers(self._problem.network)
        if any(map(has_default_weights, layers)) and not self.has_measurements:
            interior = max(self.terms, key=lambda term: term.dimension)
            samples = [t.draw(256 if t is interior else 1, random) for t in self.terms]
            self.objective.set_examples(
                *(
                    self.create_uniform_examples(*pair, 1)
                    for pair in zip(self.terms, samples, strict=True)
                )
            )
            initialize_input_layers(self.objective, random)

    def prepare_optimizer(self, optimizer: Any) -> None:
        """Let the optimizer choose its coordinates, from a uniform draw of each term's points."""
        self.objective.set_examples(*self._draw_examples(256))
        optimizer.prepare(self.objective)

    def create_objective(self, examples: list[Examples]) -> Objective:
        models = [self._create_model([term], term.name) for term in self.terms]
        return Objective(list(zip(models, examples, strict=True)), is_resampled=True)

    @cached_property
    def joint_model(self) -> Any:
        """All the terms in one model, whose steps an ordinary optimizer can take."""
        return self._create_model(self.terms, "terms", self._problem.optimizer)

    def create_uniform_examples(self, term: BoundTerm, points: Points, factor: float) -> Examples:
        weights = np.full(len(points[0]), factor / len(points[0]))
        return term.create_examples(points, weights, self.budget.chunk_sizes[term.name])

    def select_examples(self, plan: Plan, term: BoundTerm, pool: Pool, factor: float) -> Examples:
        size = len(pool.weights)
        if term.name in self._domains:  # Prefixes of a Sobol sequence have a low discrepancy too.
            uniforms = (np.arange(size) + 0.5) / size
        else:
            uniforms = 1 - plan.create_rng(f"draw {term.name}").random(size)
        points, weights = self._kernels.select_points(pool, plan.counts[term.name], uniforms)
        return term.create_examples(points, factor * weights, self.budget.chunk_sizes[term.name])

    def compute_factors(self, plan: Plan) -> dict[str, float]:
        return compute_factors(plan, self.terms, self.has_measurements)

    def get_time_axis(self, plan: Plan) -> TimeAxis | None:
        """The axis of the causal weights, if they apply."""
        applies = is_balancing(plan, self.terms) and needs_objective(self._problem.optimizer)
        return self._time_axis if applies and plan.is_causal else None

    def create_pools(self, plan: Plan, reused: dict[str, Pool] | None = None) -> dict[str, Pool]:
        """Evaluate the model's weights on the plan's fresh points, or on those of `reused`."""
        point, axis = Point.at(self.objective), self.get_time_axis(plan)
        noise = plan.create_rng("perturbation").normal(size=self.objective.layout.size)
        perturbed_point = point.apply_step(_PERTURBATION * noise)
        pools = {}
        for term, part, perturbed_part in zip(
            self.terms, point.parts, perturbed_point.parts, strict=True
        ):
            points = reused[term.name].points if reused else self._draw_pool_points(plan, term)
            size = len(points[0])
            chunk_size = min(size, self.budget.pool_chunk_size)
            rows = np.resize(np.arange(size), round_up(size, chunk_size))  # One shape for all.
            examples = term.create_examples(points, np.ones(size), None)
            subset = Subset(examples, rows, chunk_size, self.objective.replicas)
            chunks = [r for (r,) in part.replace_subset(subset).map_chunks(part.term.outputs)]
            first_chunk = perturbed_part.replace_subset(subset.select_chunk(0))
            ((perturbed,),) = first_chunk.map_chunks(part.term.outputs)
            epochs = max(plan.epoch_count - 1, 0), plan.epoch_count
            weights = [
                axis.compute_weights(term, points, e) if axis else np.ones(size) for e in epochs
            ]
            pools[term.name] = self._kernels.create_pool(
                points, chunks, perturbed, np.array(weights)
            )
        return pools

    def get_sensitivities(self, pools: dict[str, Pool]) -> dict[str, float]:
        """The mean over an equation's columns, or the minimum over a condition's.

        A condition such as [u − 1, u′] would otherwise be scaled by its derivative alone, and the
        equation would outweigh its value.
        """
        dimension, sensitivities = max(term.dimension for term in self.terms), {}
        for term in self.terms:
            columns = pools[term.name].sensitivities
            is_condition = term.dimension < dimension and (columns > 0).all()
            sensitivities[term.name] = float(columns.min() if is_condition else columns.mean())
        return sensitivities

    def compute_losses(self, pools: dict[str, Pool]) -> dict[str, float]:
        """Each term's mean square, and the penalty at the model's weights."""
        penalty = self.objective.penalty.value_and_gradient(self.objective.layout.read())[0]
        return {name: pool.loss for name, pool in pools.items()} | {_PENALTY: float(penalty)}

    def create_logs(self, losses: dict[str, float]) -> Logs:
        loss = sum(term.weight * losses[term.name] for term in self.terms) + losses[_PENALTY]
        return {"loss": loss} | {f"{term.name}_loss": losses[term.name] for term in self.terms}

    @cached_property
    def _time_axis(self) -> TimeAxis | None:
        return find_time_axis(self.terms)

    @property
    def has_measurements(self) -> bool:
        """Whether any arrays hold more than a single point or an initial condition."""
        has_data = any(term.is_measured for term in self.terms)
        return has_data and self._time_axis is None

    def _draw_examples(self, count: int) -> list[Examples]:
        random = np.random.default_rng(0)
        return [
            self.create_uniform_examples(t, t.draw(count, random), t.weight) for t in self.terms
        ]

    def _draw_pool_points(self, plan: Plan, term: BoundTerm) -> Points:
        count, random = plan.pool_counts[term.name], plan.create_rng(f"pool {term.name}")
        if term.name in self._domains:
            arrays = draw_sobol_points(self._domains[term.name], count, random)
            return [array.astype(term.dtype) for array in arrays]
        return term.arrays or term.draw(count, random)

    def _create_model(self, terms: list[BoundTerm], name: str, optimizer: Any = None) -> Any:
        problem, dtype = self._problem, terms[0].dtype
        losses = [keras.losses.MeanSquaredError("sum", dtype=dtype) for _ in terms]
        with backend.Replicas(problem).scope(), use_floatx(dtype):
            model = wrap(TermModel(terms, name))
            model.compile(
                optimizer,
                loss=losses if losses[1:] else losses[0],
                run_eagerly=problem.run_eagerly,
                jit_compile=problem.jit_compile,
            )
        return model
