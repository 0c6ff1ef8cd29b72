"""`tidegsa probe`."""

from __future__ import annotations

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lit_tidegsa.console import log, printable
from lit_tidegsa.errors import UserError
from lit_tidegsa.evaluate.commands import naming_a_lack_of_memory, positive, subject_of
from lit_tidegsa.evaluate.commands.outputs import Outputs, add_outputs
from lit_tidegsa.evaluate.probes import PROBES, Settings, find_probe

SUMMARY = "look inside a model, and intervene"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "probes:\n" + "\n".join(f"  {name:<12}{probe.summary}" for name, probe in PROBES.items())
    add = parser.add_argument
    # With "*", argparse would take no names that follow a flag.
    add("names", nargs="+", metavar="NAME", help="by default, every probe that applies").required = False
    add(
        "--text",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="in place of the run's held-out text; each on its own",
    )
    add("--text-column", metavar="NAME", help="the column or JSON key that holds that text")
    add("--split", choices=("test", "val"), help="of the run's own text; by default test")
    add("--tokens", type=positive, metavar="N", help="the most tokens to read; each probe has its own default")
    add("--length", type=positive, metavar="N", help="tokens a window; by default the training length")
    add("--reach", type=positive, metavar="N", help=f"go to N times that length; by default {Settings.reach}")
    add(
        "--batch",
        type=positive,
        metavar="N",
        help=f"sequences at once in the timed probes; by default {Settings.batch}",
    )
    add("--pairs", type=Path, metavar="FILE", help="for separation: a CSV file of template, first, second and group")
    add("--words", nargs="+", action="extend", metavar="WORD", help="for nearest: the tokens to look up")
    add("--against", metavar="MODEL", help="give the difference from this model, where a probe can")
    add_outputs(parser)


def run(options: argparse.Namespace) -> int:
    """Probes that do not apply are passed over. One that is refused does not stop the others."""
    names, choices = _request(options)

    from lit_tidegsa.evaluate.finding import NotApplicable
    from lit_tidegsa.evaluate.probes.bench import Bench

    subject = subject_of(options)
    other = subject_of(argparse.Namespace(**vars(options) | {"model": options.against})) if options.against else None
    outputs, benches = Outputs(subject, options), [Bench(subject, settings, other) for settings in choices]
    document: dict[str, dict[str, Any]] = {"probes": {}, "not_applicable": {}, "failed": {}}
    for name in names:
        for bench in benches if "text" in PROBES[name].reads else benches[:1]:
            try:
                with naming_a_lack_of_memory("it", _less_memory(name)):
                    finding = bench.measure(name)
            except UserError as error:
                document["not_applicable" if isinstance(error, NotApplicable) else "failed"][name] = str(error)
                continue
            outputs.add(finding)
            found = {"metrics": finding.metrics, "rows": finding.rows, "caption": finding.caption}
            document["probes"][finding.key.removeprefix("probe/")] = found

    skipped, failed = _by_reason(document["not_applicable"], "not applicable"), _by_reason(document["failed"], "failed")
    if not document["probes"]:
        raise UserError("\n".join(failed + skipped))
    for line in skipped:
        log.info(line)
    for line in failed:
        log.error(line)
    return max(outputs.finish(document), 2 * bool(failed))


def _request(options: argparse.Namespace) -> tuple[list[str], list[Settings]]:
    """The probes, and the settings for each text. A flag that would have no effect is refused."""
    names = list(dict.fromkeys(options.names or PROBES))
    read = {setting for name in names for setting in find_probe(name).reads}
    given = {field.name: value for field in fields(Settings) if (value := getattr(options, field.name)) is not None}
    for setting in given.keys() - read:
        readers = ", ".join(name for name, probe in PROBES.items() if setting in probe.reads)
        raise UserError(f"--{setting.replace('_', '-')} has no effect on {', '.join(names)}; it is for {readers}")
    texts = list(dict.fromkeys(given.pop("text", ())))
    if texts and "split" in given:
        raise UserError("--split is for the run's own text; give either it or --text")
    if "text_column" in given and not texts:
        raise UserError("--text-column needs --text")
    if len({Path(text).name for text in texts}) < len(texts):
        raise UserError("--text: results are filed by the file's name, and two have the same; rename one")
    for text in set(texts) & set(PROBES):
        if not Path(text).exists():
            raise UserError(f"--text: there is no file {text}; put the names of probes before the flags")
    given["words"] = tuple(given.get("words", ()))
    settings = Settings(**given)
    return names, [replace(settings, text=text) for text in texts] or [settings]


def _less_memory(name: str) -> str:
    flags = [f"--{setting}" for setting in ("length", "reach", "batch") if setting in PROBES[name].reads]
    return f"lower {' or '.join(flags)}" if flags else "try --dtype bfloat16, or another --device"


def _by_reason(reasons: dict[str, str], verdict: str) -> list[str]:
    return [
        f"{', '.join(name for name in reasons if reasons[name] == reason)}: {verdict}: {printable(reason)}"
        for reason in dict.fromkeys(reasons.values())
    ]
