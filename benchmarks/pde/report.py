"""The tables and the plot of docs/pde.md, from recorded runs."""

import math
import statistics
from pathlib import Path
from typing import Any

from benchmarks.harness import Run, format_table
from benchmarks.pde.methods import METHODS
from benchmarks.pde.pinnacle import PINNACLE
from benchmarks.pde.suite import BOX_PROBLEMS

# No setting of the library or of the benchmark was chosen by these.
HELD_OUT = ("kovasznay", "Poisson3d-CG", "Heat2d-CG", "NS2d-CG")

Record = dict[str, Any]
Groups = dict[str, dict[str, list[Record]]]  # By problem, and then by method.


def get_final_error(record: Record) -> float:
    """The latest error that was recorded within the timeout, or 1 if there is none."""
    pairs = zip(record["run"]["seconds"], record["run"]["scores"], strict=True)
    return [1.0, *(error for seconds, error in pairs if seconds <= record["timeout"])][-1]


def format_report(records: list[Record]) -> str:
    """A table for each kind of problem, backend and timeout, with medians over seeds."""
    sections = []
    for backend, timeout in sorted({(record["backend"], record["timeout"]) for record in records}):
        selected = [r for r in records if (r["backend"], r["timeout"]) == (backend, timeout)]
        for names, format_groups in ((BOX_PROBLEMS, _format_suite), (PINNACLE, _format_pinnacle)):
            if groups := _group_records([r for r in selected if r["problem"] in names]):
                counts = {len(runs) for methods in groups.values() for runs in methods.values()}
                seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
                sections.append(
                    f"Relative L2 error after {timeout:g} s on {backend}; seeds: {seeds}"
                )
                sections.append(format_groups(groups))
    return "\n\n".join(sections)


def plot_errors(records: list[Record], path: Path) -> None:
    import matplotlib.pyplot as plt

    groups = _group_records(records)
    column_count = min(4, len(groups))
    row_count = math.ceil(len(groups) / column_count)
    size = (max(8, 3 * column_count), 2.6 * row_count + 0.5)
    figure, grid = plt.subplots(
        row_count, column_count, figsize=size, layout="constrained", squeeze=False
    )
    lines = {}
    for axes, (problem, methods) in zip(grid.flat, groups.items(), strict=False):
        for method, runs in methods.items():
            color, label = f"C{list(METHODS).index(method)}", METHODS[method].label.strip("`")
            for run in (record["run"] for record in runs):
                (lines[label],) = axes.semilogy(run["seconds"], run["scores"], color, linewidth=1)
        axes.set(title=_format_title(problem).replace("`", ""), xlabel="seconds", xlim=(0, None))
    for axes in grid.flat[len(groups) :]:
        axes.remove()
    figure.supylabel("relative L2 error")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    figure.savefig(path, dpi=80)


def _group_records(records: list[Record]) -> Groups:
    groups: Groups = {}
    get_rank = [*BOX_PROBLEMS, *PINNACLE, *METHODS].index
    for record in sorted(records, key=lambda r: (get_rank(r["problem"]), get_rank(r["method"]))):
        groups.setdefault(record["problem"], {}).setdefault(record["method"], []).append(record)
    return {problem: _select_best_settings(runs) for problem, runs in groups.items()}


def _select_best_settings(runs: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """Keep the best of the methods that share a label, under the name of the first."""
    names = {method.label: name for name, method in reversed(METHODS.items())}
    ranked = sorted(runs, key=lambda name: _get_median_error(runs[name]), reverse=True)
    return {names[METHODS[name].label]: runs[name] for name in ranked}


def _format_suite(groups: Groups) -> str:
    """The speed-up is the best other method's time over ours, to within 10% of its final error."""
    methods, rows, speedups = _list_methods(groups), [], []
    for problem, runs in groups.items():
        cell, rivals = "", [records for method, records in runs.items() if method != "newton"]
        if rivals and "newton" in runs:
            best = min(rivals, key=_get_median_error)
            target = 1.1 * _get_median_error(best)
            speedups.append(
                _get_median_time(best, target) / _get_median_time(runs["newton"], target)
            )
            cell = f"{speedups[-1]:.1f}x" if speedups[-1] > 0 else "not reached"
        rows.append([_format_title(problem), *_format_errors(runs, methods), cell])
    table = format_table(["Problem", *(METHODS[m].label for m in methods), "Speed-up"], rows)
    if reached := [ratio for ratio in speedups if 0 < ratio < math.inf]:
        table += (
            f"\n\nThe geometric mean speed-up is {statistics.geometric_mean(reached):.1f}x, "
            f"on the {len(reached)} of {len(speedups)} problems where that error was reached."
        )
    return table


def _format_pinnacle(groups: Groups) -> str:
    methods, rows, ratios = _list_methods(groups), [], []
    for problem, runs in groups.items():
        published, cell = PINNACLE[problem].published_error, ""
        if "newton" in runs:
            ratios.append(published / _get_median_error(runs["newton"]))
            cell = f"{ratios[-1]:.2g}x" if ratios[-1] < 10 else f"{ratios[-1]:,.0f}x"
        errors = _format_errors(runs, methods)
        rows.append([_format_title(problem), *errors, _format_number(published), cell])
    labels = [METHODS[method].label for method in methods]
    table = format_table(["Problem", *labels, "Published", "Published over ours"], rows)
    if ratios and min(ratios) > 0:
        table += (
            f"\n\nThe error is below the published one on {sum(r > 1 for r in ratios)} of "
            f"{len(ratios)}. The geometric mean of the ratios is "
            f"{statistics.geometric_mean(ratios):.1f}x."
        )
    return table


def _list_methods(groups: Groups) -> list[str]:
    return [method for method in METHODS if any(method in runs for runs in groups.values())]


def _get_median_error(records: list[Record]) -> float:
    return statistics.median(map(get_final_error, records))


def _get_median_time(records: list[Record], target: float) -> float:
    return statistics.median(Run(**r["run"]).find_time_to(target) or math.inf for r in records)


def _format_errors(runs: dict[str, list[Record]], methods: list[str]) -> list[str]:
    return [_format_number(_get_median_error(runs[m])) if m in runs else "" for m in methods]


def _format_number(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.1e}".replace("e-0", "e-")


def _format_title(problem: str) -> str:
    return f"`{problem}`" + ", held out" * (problem in HELD_OUT)
