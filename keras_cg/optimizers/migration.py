"""Optimizer state in the formats of earlier releases."""

import re

from keras_cg.optimizers.state import Arrays

FORMAT = 3

# Format 1 had one dict for all components. These are the records that its keys belong to.
_FORMAT_1_RECORDS = {
    "run": ("seed", "steps", "sizes"),
    "cg": ("damping", "trust", "step", "curvature_doublings"),
    "direct": ("relative_damping", "scales", "start_sizes"),
    "lbfgs": ("past_steps", "past_changes"),
    "nonlinear_cg": ("gradient", "direction", "step_size"),
    "stochastic.path": ("position", "velocity", "mean"),
    "kfac": ("work", "refreshes", "diagonal"),
}
_FORMAT_1_RENAMED = {"coolings": "schedule.halvings", "examples_seen": "schedule.examples"}
_FORMAT_2_RENAMED = {
    "cg.trust": "cg.step_scale",
    "kfac.refreshes": "kfac.refresh_count",
    "kfac.work": "kfac.operation_count",
    "scales.roots": "scales.sqrt_hessian_diagonal",
}

# The momentum, statistics and counters of earlier stochastic step rules, which the present rule
# estimates anew within a few steps. `origin` was a copy of the model's weights, and nothing read
# `value`.
_OBSOLETE = re.compile(
    r"walked|level|stiffness|noise|relief|epoch_examples|epoch_loss|origin|velocity|value|run\.value"
    r"|stochastic\.blocks\..*|stochastic\.path\.(velocity|level|descent|highest|norm|floor)"
    r"|schedule\.(since_start|undisturbed|learnt|next_refresh|unit)"
)


def migrate_state(arrays: Arrays, version: int, has_custom_preconditioner: bool) -> Arrays:
    """The entries of a file of format `version`, under the present names."""
    if version > FORMAT:
        raise ValueError(
            f"The optimizer was saved in format {version}, and this keras-cg reads formats up to "
            f"{FORMAT}. Upgrade keras-cg, or load the model with `compile=False`."
        )
    if version == FORMAT:
        return arrays
    arrays = {key: value for key, value in arrays.items() if not is_obsolete(key)}
    if version == 1:
        arrays = {
            _FORMAT_1_RENAMED.get(key) or _map_format_1_key(key, has_custom_preconditioner): value
            for key, value in arrays.items()
        }
    return {_FORMAT_2_RENAMED.get(key, key): value for key, value in arrays.items()}


def is_obsolete(key: str) -> bool:
    """Whether the migration drops this key of format 1 or 2."""
    return bool(_OBSOLETE.fullmatch(key))


def _map_format_1_key(key: str, has_custom_preconditioner: bool) -> str:
    record = next((name for name, keys in _FORMAT_1_RECORDS.items() if key in keys), None)
    if has_custom_preconditioner and record in (None, "kfac", "lbfgs", "nonlinear_cg"):
        return f"preconditioner.entries.{key}"
    if factor := re.fullmatch(r"factor_(\d+)", key):
        return f"kfac.factors.{factor[1]}"
    return f"{record or 'preconditioner.entries'}.{key}"
