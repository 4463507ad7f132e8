"""The figures of docs/uncertainty.md: `python -m benchmarks.uncertainty PART`."""

import argparse
from pathlib import Path

from benchmarks.uncertainty import (
    certified,
    classifiers,
    constants,
    convolutional,
    coverage,
    regressions,
    tables,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True, metavar="PART")

    part = parts.add_parser("nist", help=certified.__doc__)
    part.add_argument(
        "--data", dest="directory", type=Path, required=True, help="NIST's .dat files"
    )
    part.set_defaults(report=certified.print_report)

    part = parts.add_parser("coverage", help="how often an interval covers the true value")
    part.add_argument(
        "--fits",
        dest="fit_count",
        type=int,
        default=150,
        help="of the formula; a fifth of a network",
    )
    part.set_defaults(report=coverage.print_report)

    part = parts.add_parser("regressions", help=regressions.__doc__)
    part.add_argument("--seeds", dest="seed_count", type=int, default=2)
    part.set_defaults(report=regressions.print_report)

    part = parts.add_parser("constants", help=constants.__doc__)
    part.add_argument("--fits", dest="fit_count", type=int, default=40)
    part.set_defaults(report=constants.print_report)

    part = parts.add_parser("classifiers", help=classifiers.__doc__)
    part.add_argument("--seed", type=int, default=0)
    part.set_defaults(report=classifiers.print_report)

    part = parts.add_parser("tables", help=tables.__doc__)
    part.add_argument("--splits", type=int, default=5)
    part.add_argument("--activation", default="relu")
    part.set_defaults(report=tables.print_report)

    part = parts.add_parser("cnn", help=convolutional.__doc__)
    part.add_argument("--data", dest="directory", required=True, help="Fashion-MNIST's four files")
    part.add_argument("--epochs", type=int, default=3)
    part.add_argument("--tested", dest="test_count", type=int, default=1000, help="test images")
    part.set_defaults(report=convolutional.print_report)

    options = vars(parser.parse_args())
    options.pop("report")(**options)


if __name__ == "__main__":
    main()
