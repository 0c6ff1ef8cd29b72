"""`tidegsa ui`."""

import argparse

from lit_tidegsa.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=positive, default=5000, help="the port to listen on; by default 5000")


def run(options: argparse.Namespace) -> int:
    from lit_tidegsa.tracking.ui import serve_ui

    return serve_ui(options.port)
