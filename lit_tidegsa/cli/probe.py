"""`tidegsa probe`."""

import argparse

from lit_tidegsa.cli.arguments import add_model, add_options, read_options
from lit_tidegsa.cli.outputs import add_outputs, print_json
from lit_tidegsa.evaluate.options import ModelOptions
from lit_tidegsa.evaluate.probes import PROBES, Settings, readers_of
from lit_tidegsa.util.console import log, printable
from lit_tidegsa.util.errors import UserError

Reasons = list[tuple[str, str]]
"""Pairs of a probe and a reason why it gave nothing. A probe may have a reason for each text."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [NAME ...] [options]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    probes = [
        f"  {name:<12}{probe.summary}{f' ({probe.tokens:,} tokens)' if probe.tokens else ''}"
        for name, probe in PROBES.items()
    ]
    readers = [f"  --{name:<10}{', '.join(readers_of(name))}" for name in ("reach", "batch", "against")]
    parser.epilog = "\n".join(["probes:", *probes, "", "flags that only some probes use:", *readers])
    add_model(parser)
    # With "*", argparse would take no names that follow a flag.
    names = parser.add_argument("names", nargs="+", metavar="NAME", help="Probes from the list below; by default all.")
    names.required = False
    add_options(
        parser,
        Settings,
        text={"metavar": "FILE", "nargs": "+", "action": "extend"},
        text_column={"metavar": "NAME"},
        pairs={"metavar": "FILE"},
        words={"metavar": "WORD"},
        against={"metavar": "MODEL"},
    )
    add_outputs(parser)


def run(options: argparse.Namespace) -> int:
    """A probe that does not apply is no failure, unless nothing at all was measured."""
    text, *more_texts = options.text or [None]
    model, settings = read_options(ModelOptions, options), read_options(Settings, options, text=text)

    from lit_tidegsa.evaluate.probing import probe
    from lit_tidegsa.evaluate.results import Done, Failed, Inapplicable, show_finding

    results = probe(
        model,
        options.names or (),
        settings,
        more_texts=more_texts,
        out=options.out,
        logged=not options.no_log,
        on_result=None if options.json else show_finding,
    )
    done = [one for one in results if isinstance(one, Done)]
    skipped = [(one.step.name, one.reason) for one in results if isinstance(one, Inapplicable)]
    failed = [(one.step.name, str(one.error)) for one in results if isinstance(one, Failed)]
    if not done:
        raise UserError("\n".join(_lines(failed, "failed") + _lines(skipped, "not applicable")))
    for line in _lines(skipped, "not applicable"):
        log.info(line)
    for line in _lines(failed, "failed"):
        log.error(line)
    if options.json:
        measured = {
            found.key.removeprefix("probe/"): {"metrics": found.metrics, "rows": found.rows, "caption": found.caption}
            for found in (one.finding for one in done)
        }
        print_json({"probes": measured, "not_applicable": _by_probe(skipped), "failed": _by_probe(failed)})
    return UserError.exit_code if failed else int(any(one.save_error for one in done))


def _by_probe(reasons: Reasons) -> dict[str, str]:
    return {name: "\n".join(own) for name, own in _grouped(reasons).items()}


def _lines(reasons: Reasons, verdict: str) -> list[str]:
    """Returns a line for each reason, with all the probes that it holds for."""
    by_reason = _grouped([(reason, name) for name, reason in reasons])
    return [f"{', '.join(names)}: {verdict}: {printable(reason)}" for reason, names in by_reason.items()]


def _grouped(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, value in dict.fromkeys(pairs):
        groups.setdefault(key, []).append(value)
    return groups
