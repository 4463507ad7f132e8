"""Races `NewtonCG()` against tuned optimizers on eighteen workloads.

    python -m benchmarks.suite --fashion DIRECTORY --cifar DIRECTORY --mnist DIRECTORY

A rival gets T seconds, its tuned rate and batch size, a warm-up, and a decay that ends at T. The
loss is the objective where there is a penalty, and otherwise the lowest on held-out data. The
speed-up is T over the time that `NewtonCG()` takes to the rival's loss; "<" marks a loss that it
did not reach. Every clock starts before `compile`. KERAS_BACKEND selects the backend.

`NewtonCG()` runs with its defaults, in up to three modes:

    horizon      whole fits of several lengths, so that it knows `epochs`
    no-horizon   one fit with unlimited `epochs`, which is stopped at the best rival's loss
    epochs       the same `epochs` and `batch_size` as tuned Adam; the tasks only
"""

import argparse
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import keras

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.suite import report
from benchmarks.suite.race import Race, search_horizons
from benchmarks.suite.rivals import FIRST_ORDER, OPTIMIZERS, RIVALS, SCHEDULE_FREE
from benchmarks.suite.tune import Tuner
from benchmarks.suite.workloads import ADAM_BY_EPOCHS, ARCHITECTURES, TASKS, WORKLOADS, Workload

MODES = ("horizon", "no-horizon", "epochs")
WORKLOAD_GROUPS = {"architectures": list(ARCHITECTURES), "tasks": list(TASKS)}
RIVAL_GROUPS = {"best": RIVALS, "first-order": FIRST_ORDER}  # Each selects its best member.
DIRECTORY_FLAGS = {"fashion": "Fashion-MNIST", "cifar": "CIFAR-10", "mnist": "MNIST"}


def create_list_parser(choices: Iterable[str]) -> Callable[[str], list[str]]:
    """Return a case-insensitive parser of comma-separated `choices`."""
    by_key = {choice.lower(): choice for choice in choices}

    def parse_list(text: str) -> list[str]:
        keys = [key for key in text.lower().split(",") if key]
        if not by_key.keys() >= set(keys):
            raise argparse.ArgumentTypeError(f"must be among {','.join(by_key)}. Received: {text}")
        return [by_key[key] for key in keys]

    return parse_list


def parse_flags() -> argparse.Namespace:
    parser = harness.create_parser(__doc__)
    add, positive = parser.add_argument, harness.parse_positive_float
    for flag, title in DIRECTORY_FLAGS.items():
        add(f"--{flag}", metavar="DIRECTORY", help=f"the directory of {title}")
    for flag, choices, default, note in (
        ("workloads", [*WORKLOAD_GROUPS, *WORKLOADS], list(WORKLOADS), ""),
        ("rivals", [*RIVAL_GROUPS, *OPTIMIZERS], RIVALS, "; first-order is Adam or SGD"),
        ("modes", MODES, MODES, ""),
    ):
        description = f"comma-separated: {', '.join(choices)}{note}"
        add(f"--{flag}", type=create_list_parser(choices), default=default, help=description)
    add("--seconds", type=positive, help="T; by default, each workload's own")
    add("--overtime", type=positive, default=1.5, help="NewtonCG's timeout, as a multiple of T")
    add("--fits", type=harness.parse_positive_int, default=3, help="the most fits with a horizon")
    add("--seeds", nargs="+", type=int, default=[0])
    add("--check", action="store_true", help="run the best rival for T/2, to detect a plateau")
    add("--cpu-time", action="store_true", help="count this process's CPU seconds")
    add("--results", type=Path, help="append each run to this JSON Lines file")
    add("--tune", choices=["rate", "batch"], help="tune the rivals' rates, or batch sizes too")
    flags = parser.parse_args()
    groups = (WORKLOAD_GROUPS.get(key, [key]) for key in flags.workloads)
    flags.workloads = list(dict.fromkeys(itertools.chain(*groups)))
    for key in flags.workloads:
        flag = WORKLOADS[key].directory_flag
        if flag and not getattr(flags, flag):
            parser.error(f"The workload {key} needs --{flag}.")
    if flags.results and not flags.results.parent.is_dir():
        parser.error(f"The directory of --results does not exist: {flags.results.parent}")
    return flags


def select_rivals(workload: Workload, requested: Iterable[str]) -> list[str]:
    """Replace each group by its member with the lowest loss when the workload was tuned."""
    names = (
        next(key for key in workload.settings if key in RIVAL_GROUPS[name])
        if name in RIVAL_GROUPS
        else name
        for name in requested
    )
    return list(dict.fromkeys(names))


def generate_runs(race: Race, flags: argparse.Namespace) -> Iterator[tuple[str, Run]]:
    def run_checked(function: Callable[..., Run], *arguments: object) -> Run:
        run = function(*arguments)
        return function(*arguments) if run.is_stalled else run

    runs, timeout = {}, flags.overtime * race.budget
    for name in select_rivals(race.workload, flags.rivals):
        if name in race.workload.settings or name == SCHEDULE_FREE:
            runs[name] = run_checked(race.run_rival, name, race.budget)
            yield name, runs[name]
        else:
            print(f"  {name}: skipped, as it has no tuned setting. Find one with --tune.")
    if best := report.find_best_rival(runs, RIVALS):
        target = runs[best].best_score
        if flags.check:
            run = run_checked(race.run_rival, best, race.budget / 2)
            yield best + report.HALF_BUDGET_SUFFIX, run
        if "horizon" in flags.modes:
            first_order = report.find_best_rival(runs, FIRST_ORDER) or best
            # The first fit gets half the examples that the best rival took to its best loss.
            example_count = runs[best].step_count * race.get_setting(best).batch_size
            fraction = runs[best].find_time_to(target) / race.budget
            search = search_horizons(
                lambda pass_count: run_checked(race.run_with_horizon, pass_count, timeout),
                0.5 * fraction * example_count / race.example_count,
                [target, runs[first_order].best_score],
                timeout,
            )
            for run in itertools.islice(search, flags.fits):
                yield report.NEWTON, run
        if "no-horizon" in flags.modes:
            run = run_checked(race.run_without_horizon, timeout, target)
            yield report.NEWTON_WITHOUT_HORIZON, run
    if "epochs" in flags.modes and race.workload.epochs:
        adam = race.run_rival(ADAM_BY_EPOCHS, race.budget)
        yield ADAM_BY_EPOCHS, adam
        yield report.NEWTON_BY_EPOCHS, race.run_by_epochs(10 * adam.seconds[-1])


def print_tuned_settings(race: Race, flags: argparse.Namespace) -> None:
    names = [name for name in select_rivals(race.workload, flags.rivals) if name != SCHEDULE_FREE]
    if "epochs" in flags.modes and race.workload.epochs:
        names.append(ADAM_BY_EPOCHS)
    for name in names:
        tuner = Tuner(race, name)
        best = tuner.tune(flags.tune == "batch" and name != ADAM_BY_EPOCHS)
        setting = f"Setting({best.rate:.2g}, {best.batch_size})"
        print(f'"{name}": {setting},  # Loss {tuner.losses[best]:.5g}', flush=True)


def main() -> int:
    flags = parse_flags()
    timer = time.process_time if flags.cpu_time else time.perf_counter
    results: report.Results = {}
    failures = []
    for seed, name in itertools.product(flags.seeds, flags.workloads):
        print(f"{name}, seed {seed}, on {keras.backend.backend()}", flush=True)
        key = report.RaceKey(name, seed, flags.seconds or WORKLOADS[name].seconds)
        try:
            race = Race(WORKLOADS[name], vars(flags), seed, key.budget, timer)
            if flags.tune:
                print_tuned_settings(race, flags)
                continue
            for run_name, run in generate_runs(race, flags):
                summary = f"{run.best_score:.5g}; {run.step_count} steps, {run.seconds[-1]:.1f} s"
                print(f"  {run_name}: {summary}", flush=True)
                results.setdefault(key, {})[run_name] = run
                if flags.results:
                    report.append_run(flags.results, key, run_name, run)
        except Exception:  # The remaining workloads still run.
            traceback.print_exc()
            failures.append(name)
    print(f"\n{report.format_report(results)}")
    if failures:
        print(f"Failed: {', '.join(failures)}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
