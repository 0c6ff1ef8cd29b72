"""`tidegsa plan`, `sweep`, `status` and `report`. Each returns its exit code."""

import json
from argparse import Namespace
from collections import Counter

from lit_tidegsa.console import log, stdout
from lit_tidegsa.errors import UserError
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.plan_view import PlanView, plain_table
from lit_tidegsa.study.spec import Study, read_study


def plan(options: Namespace) -> int:
    for study in _studies(options):
        view = PlanView(make_plan(study), options.time, options.device_gb)
        if options.json:
            print(json.dumps(view.to_json(), indent=1))
        else:
            view.print(stdout())
    return 0


def sweep(options: Namespace) -> int:
    from lit_tidegsa.study.report.publish import publish
    from lit_tidegsa.study.sweep import Sweep

    plans = [make_plan(study) for study in _studies(options)]
    for warning in (warning for one in plans for warning in PlanView(one).warnings):
        log.warning(warning)
    worst = 0
    for one in [Sweep(one, options.workers) for one in plans]:
        code = one.run()
        if code > 1:
            return code
        worst = max(worst, code)
        publish(one.plan.study)
    if worst:
        log.error("some runs failed; run the same command to try those again")
    return worst


def status(options: Namespace) -> int:
    from lit_tidegsa.study.status import STATES, count_runs

    console = stdout()
    for study in _studies(options):
        counts, failures = count_runs(study)
        total = sum(counts.values(), Counter[str]())
        console.print(f"{study.title}: {', '.join(f'{total[state]} {state}' for state in STATES)}", style="bold")
        table = plain_table("arm", *STATES)
        for name, count in counts.items():
            table.add_row(name, *(str(count[state]) for state in STATES))
        console.print(table, *failures, sep="\n")
    return 0


def report(options: Namespace) -> int:
    from lit_tidegsa.study.report.publish import publish

    for study in _studies(options):
        publish(study, options.metric, options.direction, options.json)
    return 0


def _studies(options: Namespace) -> list[Study]:
    sizes = list(dict.fromkeys(options.size or [None]))
    if len(sizes) > 1 and getattr(options, "json", False):
        raise UserError("--json describes one size; give --size once")
    return [read_study(options.study, size) for size in sizes]
