"""`tidegsa status`."""

import argparse
from collections import Counter

from lit_tidegsa.cli.arguments import add_study, read_sizes
from lit_tidegsa.util.console import plain_table, stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser)


def run(options: argparse.Namespace) -> int:
    from lit_tidegsa.study.status import STATES, count_runs

    console = stdout()
    for study in read_sizes(options):
        counts, remarks = count_runs(study)
        total = sum(counts.values(), Counter[str]())
        console.print(f"{study.title}: {', '.join(f'{total[state]} {state}' for state in STATES)}", style="bold")
        table = plain_table("arm", *STATES)
        for name, count in counts.items():
            table.add_row(name, *(str(count[state]) for state in STATES))
        console.print(table, *remarks, sep="\n")
    return 0
