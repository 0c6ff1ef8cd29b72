"""`tidegsa generate`."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from lit_tidegsa.cli.arguments import add_model, positive, read_options
from lit_tidegsa.evaluate.options import ModelOptions
from lit_tidegsa.util.console import printable
from lit_tidegsa.util.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--prompt TEXT ...] [--prompt-file FILE] [options]"
    add_model(parser)
    add = parser.add_argument
    add(
        "--prompt",
        dest="prompts",
        action="extend",
        nargs="+",
        metavar="TEXT",
        help="One or more texts to continue; '' starts a new document.",
    )
    add(
        "--prompt-file",
        dest="prompts",
        action="append",
        type=Path,
        metavar="FILE",
        help="A file whose whole text is one prompt; repeatable.",
    )
    add(
        "--max-new-tokens",
        type=positive,
        default=64,
        metavar="N",
        help="The most tokens to add to each prompt; by default %(default)s.",
    )
    add("--stop", action="append", default=[], metavar="TEXT", help="End a continuation before this text; repeatable.")
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="The sampling temperature; by default 0, which is greedy, or 1 with --top-k or --top-p.",
    )
    add("--top-k", type=positive, metavar="K", help="Sample among the K likeliest tokens; by default among all.")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="Sample among the fewest tokens whose probabilities add up to P; by default 1.",
    )
    add("--seed", type=int, default=0, metavar="N", help="The seed of the sampling; by default %(default)s.")
    add("--batch-size", type=positive, default=16, metavar="N", help="Prompts at a time; by default %(default)s.")
    add("--json", action="store_true", help="Print JSON: each prompt, its new text and ids, and why it ended.")


def run(options: argparse.Namespace) -> int:
    if not options.prompts:
        raise UserError("give at least one --prompt or --prompt-file")

    from lit_tidegsa.evaluate.continuation import continue_prompts
    from lit_tidegsa.evaluate.generation import Sampling

    narrowed = options.top_k is not None or options.top_p is not None
    temperature = float(narrowed) if options.temperature is None else options.temperature
    results = continue_prompts(
        read_options(ModelOptions, options),
        options.prompts,
        max_new_tokens=options.max_new_tokens,
        stops=options.stop,
        sampling=Sampling(temperature, options.top_k, 1.0 if options.top_p is None else options.top_p, options.seed),
        batch_size=options.batch_size,
    )
    if options.json:
        print(json.dumps(list(map(dataclasses.asdict, results)), indent=1))
    else:
        _show([one.prompt + one.text for one in results])
    return 0


def _show(texts: list[str]) -> None:
    for number, text in enumerate(texts, 1):
        if len(texts) > 1:
            print(f"--- {number} ---")
        # A model can emit any byte, terminal escapes among them.
        shown = "".join(one if one in "\n\t" else printable(one) for one in text) if sys.stdout.isatty() else text
        encoding = sys.stdout.encoding or "utf-8"
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
