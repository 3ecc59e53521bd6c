"""Compares the heads on ICD-10-CM and WordNet, and prints the tables as Markdown.

    python -m tools.compare --out runs/compare --plot docs/comparison.png

Repeat the command to go on where it stopped. To use more cores, start several with --untimed and
other --heads or --tasks, and then one without.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from hypdist.cli.reporting import one_line_errors
from recipes.wordnet import DEBIAN_FOLDER
from tools.compare import report
from tools.compare.studies import EVERY_HEAD, STUDIES, reported
from tools.compare.trials import Trial, Trials


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder of results")
    parser.add_argument("--tasks", nargs="+", choices=("icd10", "wordnet"), default=("icd10", "wordnet"))
    parser.add_argument("--heads", nargs="+", choices=EVERY_HEAD, default=EVERY_HEAD, metavar="HEAD")
    parser.add_argument("--wordnet", type=Path, default=DEBIAN_FOLDER, help="WordNet 3.0's dict folder")
    parser.add_argument("--plot", type=Path, help="draw top-1 against dim into this file")
    parser.add_argument("--untimed", action="store_true", help="leave the step times for a quiet machine")
    args = parser.parse_args(argv)

    trials, results = Trials(args.out, args.wordnet), {}
    for study in STUDIES:
        heads = [head for head in study.heads if study.task in args.tasks and head in args.heads]
        if heads:
            results[study] = {head: reported(trials, study, head) for head in heads}
    for study, found in results.items():
        timed = [Trial(study.task, head, study.dim, study.epochs) for head in found]
        report.print_study(study, found, {} if args.untimed else trials.step_seconds(timed))
    if args.plot:
        report.plot(results, args.plot)


if __name__ == "__main__":
    with one_line_errors():
        main()
