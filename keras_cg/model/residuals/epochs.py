"""The epochs of `Residuals`: select points, take steps on them, and evaluate on fresh ones."""

import copy
import math
import random
from typing import Any

import numpy as np

from keras_cg.model.evaluation import Logs
from keras_cg.model.residuals import balance, best_weights, causal, collocation
from keras_cg.model.residuals.evaluator import Evaluator
from keras_cg.model.residuals.plan import Plan
from keras_cg.model.residuals.pool import Pool
from keras_cg.model.training import needs_objective
from keras_cg.network.weights import Layout
from keras_cg.optimizers.full_batch import STEP_LOGS, Step

_GRADIENT_STEPS = 100  # In an epoch, for an optimizer that learns the curvature from gradients.
_BATCH_SIZE = 256


class CollocationEpochs:
    """See `training.Epochs`. To the callbacks an epoch is one batch."""

    steps: int | None = 1
    bar: Any = None

    def __init__(self, problem: Any, steps: int | None, batch_size: int | None) -> None:
        self._problem, self._optimizer = problem, problem.optimizer
        self._evaluator: Evaluator = problem.get_evaluator()
        self._objective, self._terms = self._evaluator.objective, self._evaluator.terms
        self._layout = Layout(problem.trainable_variables, "float64")
        self.batch_size: int | None = self._evaluator.budget.pool_chunk_size
        default_steps = getattr(self._optimizer, "steps_per_sample", _GRADIENT_STEPS)
        self._is_newton = default_steps < _GRADIENT_STEPS
        self._step_count, self._step_batch_size = steps or default_steps, batch_size or _BATCH_SIZE
        self._pools: dict[str, Pool] = {}
        self._pool_weights = np.zeros(0)  # The weights at which `_pools` were evaluated.
        if not self._optimizer.built:
            with self._objective.replicas.scope():
                self._optimizer.build(self._layout.variables)

    def load(self, epoch: int, is_first: bool) -> bool:
        if is_first:
            self._initialize_plan()
            if needs_objective(self._optimizer):
                self._evaluator.prepare_optimizer(self._optimizer)
        return True

    def run(self, callbacks: Any) -> tuple[Logs, str | None]:
        callbacks.on_train_batch_begin(0)
        best = self._layout.read()
        try:
            logs, reason = self._run_epoch(copy.deepcopy(self._problem.plan), best)
        except BaseException:
            self._layout.write(best)
            raise
        callbacks.on_train_batch_end(0, logs)
        return logs, reason

    def close(self) -> None:
        self._objective.release()
        if needs_objective(self._optimizer):
            self._optimizer.release()

    def _initialize_plan(self) -> None:
        plan, workers = self._problem.plan, self._objective.passes.workers
        if plan.seed is None:
            seed = getattr(self._optimizer, "seed", None)
            plan.seed = random.getrandbits(31) if seed is None else seed
        # Many steps on the same points need more of them.
        self._evaluator.budget.initialize_counts(plan, chunk_count=1 if self._is_newton else 2)
        if plan.epoch_count == 0 and needs_objective(self._optimizer):
            self._evaluator.initialize_network(plan.create_rng("initialization"))
        if workers.count > 1:
            self._problem.plan = Plan.from_arrays(workers.broadcast(plan.to_arrays()))
        workers.broadcast_variables(self._problem.weights)

    def _run_epoch(self, plan: Plan, best: np.ndarray) -> tuple[Logs, str | None]:
        """Train from the latest iterate, and leave the better of it and `best` in the model."""
        evaluator, checksum = self._evaluator, best_weights.compute_checksum(best)
        starts_at_best = plan.iterate is None or plan.best_checksum != checksum
        if plan.iterate is not None and not starts_at_best:
            self._layout.write(plan.iterate)
        if not np.array_equal(self._pool_weights, self._layout.read()):
            self._pools = evaluator.create_pools(plan)
        initial_losses = evaluator.compute_losses(self._pools)
        balance.update_sensitivities(plan, evaluator.get_sensitivities(self._pools))
        factors = evaluator.compute_factors(plan)
        initial_total = balance.compute_total(initial_losses, factors)
        if plan.epoch_count == 0:
            plan.initial_loss = initial_total
        if evaluator.get_time_axis(plan) and causal.is_solved_early(plan, initial_total):
            plan.is_causal = False
            self._pools = evaluator.create_pools(plan, self._pools)

        train = self._fit_sample if needs_objective(self._optimizer) else self._fit_mini_batches
        logs, reason = train(plan, factors)
        losses = evaluator.compute_losses(self._pools)
        for name, pool in self._pools.items():
            if not math.isfinite(pool.loss):
                reason = f"non-finite: term '{name}' is NaN or infinite at some points"

        plan.iterate, plan.best_checksum = None, checksum
        total = balance.compute_total(losses, factors)
        if evaluator.has_measurements:
            new, old = (
                best_weights.compute_occam_factor(self._layout, weights, self._terms)
                for weights in (self._pool_weights, best)
            )
            total *= new / old if old else 1
        has_improved = starts_at_best and total < initial_total
        if not has_improved and not str(reason).startswith("converged"):
            # Both are evaluated on the same points, and under the problem as it is now.
            self._layout.write(best)
            best_losses = evaluator.compute_losses(evaluator.create_pools(plan, self._pools))
            best_total = balance.compute_total(best_losses, factors)
            if math.isfinite(best_total) and not total <= best_total:
                plan.iterate = self._pool_weights if math.isfinite(total) else None
                losses = best_losses
            else:
                self._layout.write(self._pool_weights)
        self._problem.plan = plan
        return evaluator.create_logs(losses) | logs, reason

    def _advance_pools(self, plan: Plan) -> None:
        plan.epoch_count += 1
        budget = self._evaluator.budget
        plan.pool_counts = {name: budget.get_pool_count(n) for name, n in plan.counts.items()}
        self._pool_weights = np.zeros(0)
        self._pools = self._evaluator.create_pools(plan)
        self._pool_weights = self._layout.read()

    def _fit_sample(self, plan: Plan, factors: dict[str, float]) -> tuple[Logs, str | None]:
        evaluator, terms, initial_pools = self._evaluator, self._terms, self._pools
        self._objective.set_examples(
            *(
                evaluator.select_examples(plan, t, self._pools[t.name], factors[t.name])
                for t in terms
            )
        )
        for _ in range(self._step_count):
            step = self._optimizer.step(self._objective)
            if reason := step.stop_reason:
                break
        logs = {"points": self._objective.size} | {name: getattr(step, name) for name in STEP_LOGS}
        fitted = {p.term.name: p.value / factors[p.term.name] for p in step.point.parts}

        uses_all_rows = all(t.arrays and plan.counts[t.name] >= len(t.arrays[0]) for t in terms)
        self._advance_pools(plan)
        if str(reason).startswith("non-finite"):
            return logs, reason
        if reason and self._confirm_minimum(plan, step, factors, uses_all_rows):
            return logs, reason
        if uses_all_rows:
            return logs, None
        names = collocation.select_growing_terms(
            plan,
            terms,
            factors,
            initial={name: pool.causal_loss for name, pool in initial_pools.items()},
            fresh={name: pool.causal_loss for name, pool in self._pools.items()},
            fitted=fitted,
            is_at_minimum=bool(reason),
        )
        jacobian_width = self._objective.layout.size if self._is_newton else 0
        is_exhausted = names and not evaluator.budget.grow_counts(plan, names, jacobian_width)
        if is_exhausted and plan.epochs_since_min >= 3 * collocation.PLATEAU_EPOCHS:
            return logs, "stalled: new points no longer lower the loss"
        return logs, None

    def _confirm_minimum(
        self, plan: Plan, step: Step, factors: dict[str, float], uses_all_rows: bool
    ) -> bool:
        """Whether a minimum on the sample is one of the stated loss, on fresh points too."""
        fitted, error = (
            sum(part.value for part in step.point.parts),
            step.point.estimate_rounding_error(),
        )
        is_stated = all(factors[term.name] == term.weight for term in self._terms)
        is_stated &= self._evaluator.get_time_axis(plan) is None
        if not is_stated and fitted > 1000 * error and "converged" in str(step.stop_reason):
            plan.is_balanced = False  # The terms have no common zero, so their weights matter.
            self._pools = self._evaluator.create_pools(plan, self._pools)
            return False
        fresh = sum(factors[name] * pool.loss for name, pool in self._pools.items())
        return uses_all_rows or abs(fresh - fitted) <= 10 * error

    def _fit_mini_batches(self, plan: Plan, factors: dict[str, float]) -> tuple[Logs, None]:
        size, generator = self._step_batch_size, plan.create_rng("batches")
        dtype = self._objective.dtype
        zeros = [np.zeros((size, term.width), dtype) for term in self._terms]
        weights = [np.full(size, factors[term.name] / size, dtype) for term in self._terms]
        targets = (zeros, weights) if zeros[1:] else (zeros[0], weights[0])
        for _ in range(self._step_count):
            x = [array for term in self._terms for array in term.draw(size, generator)]
            self._evaluator.joint_model.train_on_batch(x, *targets)
        self._advance_pools(plan)
        return {}, None
