import argparse

SUMMARY = "score a model on text, benchmarks and recall tasks"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    raise NotImplementedError
