import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

ABOUT = "Score predictions in LongBench's format."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a folder of <task>.jsonl files, or one of them")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(given: Namespace) -> None:
    from ...report.table import aligned
    from .scores import BUCKETS, score_files

    scores = score_files(given.path)
    rows = [
        [
            task,
            *(
                "-" if value is None else f"{value:.2f}"
                for value in (task_scores["overall"], *task_scores["buckets"].values())
            ),
        ]
        for task, task_scores in scores.items()
    ]
    print(json.dumps(scores, indent=1) if given.json else aligned([["task", "overall", *BUCKETS], *rows]))
