"""`python -m benchmarks.accuracy`: tables on standard output, progress on standard error."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.accuracy.discovery import discovery_table
from benchmarks.accuracy.field import field_table
from benchmarks.accuracy.limits import limits_table
from benchmarks.accuracy.measure import COLUMNS, SHIPPED, Scores, measure
from benchmarks.accuracy.sources import Folders
from benchmarks.accuracy.speed import speed_table
from benchmarks.accuracy.table import all_methods, summary
from benchmarks.accuracy.tasks import TASKS
from embedkit.catalog.methods import METHODS
from embedkit.errors import EmbedkitError


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accuracy", description="Compare the methods' accuracy."
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="holds pacs-skewed/ and mnli-dev/")
    add(
        "--fashion",
        type=Path,
        metavar="DIR",
        default="/usr/share/datasets/fashion-mnist",
        help="Fashion-MNIST's files",
    )
    add(
        "--work",
        type=Path,
        metavar="DIR",
        default=Path(__file__).parents[1] / "work",
        help="keeps the caches",
    )
    add(
        "--task",
        action="append",
        choices=[task.name for task in TASKS],
        metavar="NAME",
        help="only this task",
    )
    add(
        "--method",
        action="append",
        choices=[SHIPPED, *METHODS],
        metavar="NAME",
        help="run only this; keep the others' last scores",
    )
    add("--waterbirds", type=Path, metavar="DIR", help="holds metadata.csv of Waterbirds and its pictures")
    add("--tuning-only", action="store_true", help="leave out the tasks set aside; use this while developing")
    add("--discovery", action="store_true", help="measure `discover` and `annotate --attribute` instead")
    add("--field", action="store_true", help="measure repairs from 60 answers on rows from the field instead")
    add("--limits", action="store_true", help="measure --max-fpr and --max-cost instead")
    add("--speed", action="store_true", help="time auto against dfr instead")
    return parser.parse_args()


def _compare(arguments: argparse.Namespace) -> None:
    folders = Folders(arguments.data, arguments.fashion, arguments.work, arguments.waterbirds)
    asked = [task for task in TASKS if task.name in (arguments.task or [task.name])]
    asked = [task for task in asked if not (task.aside and arguments.tuning_only)]
    lacking = {task.name: lack for task in asked if (lack := folders.lacks(task.source))}
    left_out = "".join(f"Left out {name}: it {lack}.\n" for name, lack in lacking.items())
    if not (tasks := [task for task in asked if task.name not in lacking]):
        raise EmbedkitError(f"{left_out}No task is left to run.")
    for name, table in {"discovery": discovery_table, "field": field_table, "limits": limits_table}.items():
        if getattr(arguments, name):
            print(table(tasks, folders), left_out, sep="\n\n")
            return
    (saved := folders.work / "accuracy").mkdir(parents=True, exist_ok=True)
    scores: Scores = {}
    for task in tasks:
        print(f"{task.name} ({len(scores) + 1} of {len(tasks)})", file=sys.stderr)
        path = saved / f"{task.name}.json"
        last = json.loads(path.read_text()) if arguments.method and path.exists() else {}
        columns = [
            column for column in COLUMNS if column.name not in last or column.method in arguments.method
        ]
        scores[task.name] = last | measure(task, columns, folders)
        path.write_text(json.dumps(scores[task.name]))
    print(summary(scores, tasks), all_methods(scores, tasks), left_out, sep="\n\n")


def main() -> None:
    arguments = _arguments()
    try:
        print(speed_table()) if arguments.speed else _compare(arguments)
    except EmbedkitError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
