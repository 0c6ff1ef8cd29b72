"""`tidegsa report`."""

import argparse

from lit_tidegsa.cli.arguments import add_json, add_study, check_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser, "a study file, or a folder that `tidegsa bundle` wrote")
    parser.add_argument("--metric", metavar="M", help="the logged metric to compare on; by default the study's")
    parser.add_argument(
        "--direction", choices=("minimize", "maximize"), help="which way is better, for a metric of your own"
    )
    parser.add_argument("--against", metavar="ARM", help="compare every arm with this one, as exploratory findings")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from lit_tidegsa.study.collect import open_study, questions
    from lit_tidegsa.study.report.publish import publish

    sizes, experiment = open_study(options.study, options.size or ())
    check_json(options, sizes)
    for question in questions(sizes):
        publish(question, options.metric, options.direction, options.json, options.against, experiment)
    return 0
