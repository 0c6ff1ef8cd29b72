import argparse

SUMMARY = "write a model as safetensors, with its config and tokenizer"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    raise NotImplementedError
