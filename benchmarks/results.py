"""The tables and figures of docs/results.md, from docs/results.csv: python -m benchmarks.results [--collect]

`--collect` first replaces the rows of the studies named, or of all, with what `tidegsa report` finds in ./mlruns.
"""

import argparse
import csv
import functools
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from lit_tidegsa.study.plan import Plan, make_plan
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.study.stats import PairedTest, judge
from lit_tidegsa.study.verdicts.fairness import allowing_for_edges
from lit_tidegsa.util import canvas

ROOT = Path(__file__).parents[1]
SEEDS, PAGE, IMAGES = (ROOT / "docs" / name for name in ("results.csv", "results.md", "images"))
RATE = "model.optim.lr"
Row = dict[str, str]

_DOT = {"marker": "o", "color": canvas.GREY, "alpha": 0.5}
_MEAN = {"marker": "D", "color": canvas.COLOURS[0]}


@dataclass(frozen=True, eq=False)
class Study:
    name: str
    size: str
    metrics: dict[str, str]
    """Each with its title."""

    @property
    def label(self) -> str:
        return f"{self.name}-{self.size}"

    @functools.cached_property
    def plan(self) -> Plan:
        return make_plan(read_study(ROOT / "sweeps" / f"{self.name}.yaml", self.size))


_TOKENS = {"test/loss": "all tokens", "test/loss_rare": "rare tokens"}
TEXT = [
    Study("tide-controls", "sotu", _TOKENS),
    Study("tide-controls", "sotu-long", _TOKENS),
    Study("gsa2-controls", "sotu", {"test/loss": "all tokens"}),
]
RECALL = [
    Study("recall-mqar", "key-arms", {"test/accuracy": "MQAR"}),
    Study("recall-overwrite", "key-arms", {"test/accuracy": "overwrite"}),
]
STUDIES = TEXT + RECALL


def collect(study: Study) -> list[Row]:
    rows = []
    for metric in study.metrics:
        command = [sys.executable, "-m", "lit_tidegsa", "report", f"sweeps/{study.name}.yaml", "--size", study.size]
        report = json.loads(subprocess.check_output([*command, "--metric", metric, "--json"]))
        seeds = len(study.plan.study.spec.seeds)
        if unfinished := [name for name, arm in report["arms"].items() if len(arm["values"]) < seeds]:
            sys.exit(f"{study.label}: seeds of {', '.join(unfinished)} lack {metric}; see `tidegsa report`")
        for name, arm in report["arms"].items():
            facts = {"study": study.label, "arm": name, "params": arm["params"], "lr": arm["tuned"][RATE]}
            rows += [facts | {"metric": metric, "seed": seed, "value": f"{x:.6f}"} for seed, x in arm["values"].items()]
    return rows


def values_of(study: Study, metric: str, rows: list[Row]) -> dict[str, dict[str, float]]:
    """By arm and seed."""
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        if (row["study"], row["metric"]) == (study.label, metric):
            found.setdefault(row["arm"], {})[row["seed"]] = float(row["value"])
    return found


def at_an_edge(study: Study, rows: list[Row]) -> dict[str, str]:
    """A dagger for each arm whose learning rate is at an end of those tried."""
    tried = study.plan.study.spec.tune.space[RATE].extremes
    own = [row for row in rows if row["study"] == study.label]
    return {row["arm"]: "†" for row in own if float(row["lr"]) in (min(tried), max(tried))}


def compared(study: Study, metric: str, rows: list[Row]) -> dict[str, dict[str, tuple[list[float], PairedTest]]]:
    """The report's comparisons, by the arm subtracted and then the other: each seed's difference, and the finding."""
    arms, spec, pairs = values_of(study, metric, rows), study.plan.study.spec, study.plan.pairs
    differences = [[arms[arm][seed] - x for seed, x in arms[against].items()] for arm, against in pairs]
    margin = spec.margin if metric == spec.metric else None
    chance, edge = study.plan.arms[study.plan.baseline].config.data.chance, at_an_edge(study, rows)
    gaps = [chance and 1 - chance] * len(pairs)
    judged = judge(differences, [None] * len(pairs), spec.direction_of(metric) == "minimize", margin, gaps)
    findings = [allowing_for_edges(one, *map(edge.get, pair)) for one, pair in zip(judged, pairs, strict=True)]
    found: dict[str, dict[str, tuple[list[float], PairedTest]]] = {}
    for (arm, against), *result in zip(pairs, differences, findings, strict=True):
        found.setdefault(against, {})[arm] = tuple(result)
    return found


def table(study: Study, rows: list[Row]) -> str:
    arms, edge = study.plan.arms, at_an_edge(study, rows)
    rates = {row["arm"]: float(row["lr"]) for row in rows if row["study"] == study.label}
    columns = {"arm": [f"`{name}`" for name in arms]}
    columns["parameters"] = [f"{arm.costs['params']:,}" for arm in arms.values()]
    if len({arm.costs["state_size"] for arm in arms.values()}) > 1:
        columns["state"] = [f"{arm.costs['state_size']:,}" for arm in arms.values()]
    columns["tuned rate"] = [f"{rates[name]:g}{edge.get(name, '')}" for name in arms]
    for metric, title in study.metrics.items():
        by_arm = values_of(study, metric, rows)
        values = [by_arm[name].values() for name in arms]
        if study in RECALL:
            columns["accuracy on each seed"] = [" ".join(f"{x:.2f}" for x in seeds) for seeds in values]
        columns["mean" if study in RECALL else f"loss, {title}"] = [f"{statistics.fmean(x):.3f}" for x in values]
        for against, comparisons in compared(study, metric, rows).items():
            heading = f"minus `{against}`" + (f", {title}" if len(study.metrics) > 1 else "")
            heading += "" if metric == study.plan.study.spec.metric else " (exploratory)"
            columns[heading] = [_gap(comparisons[name][1]) if name in comparisons else "" for name in arms]
    rule = ["---" if heading.startswith(("arm", "less")) else "--:" for heading in columns]
    return "".join(f"| {' | '.join(line)} |\n" for line in (columns, rule, *zip(*columns.values(), strict=True)))


def _gap(one: PairedTest) -> str:
    interval = f" [{one.ci[0]:+.3f}, {one.ci[1]:+.3f}]" if one.ci else ""
    return f"{one.diff:+.3f}{interval}, {one.verdict}"


def page(rows: list[Row]) -> str:
    """docs/results.md, with each study's table between its two marks."""
    text = PAGE.read_text(encoding="utf-8")
    for study in STUDIES:
        before, rest = text.split(start := f"<!-- {study.label} -->\n")
        text = f"{before}{start}\n{table(study, rows)}\n{rest[rest.index('<!-- end -->') :]}"
    return text


def draw_differences(study: Study, rows: list[Row]) -> Figure:
    """A panel for each metric, and for each arm that others are compared with."""
    parts = [(title, *one) for metric, title in study.metrics.items() for one in compared(study, metric, rows).items()]
    arms = [name for name in study.plan.arms if name != study.plan.baseline]
    figure = canvas.new_figure(0.95 + 0.22 * len(arms))
    panels = figure.subplots(1, len(parts), sharey=True, squeeze=False)[0]
    for axes, (title, against, comparisons) in zip(panels, parts, strict=True):
        for arm, (differences, finding) in comparisons.items():
            place = arms.index(arm)
            axes.plot(differences, [place + 0.25] * len(differences), linestyle="none", markersize=3, **_DOT)
            axes.errorbar(finding.diff, place, xerr=finding.ci[1] - finding.diff, markersize=4, **_MEAN)
        axes.axvline(0, color=canvas.INK, linewidth=0.7)
        axes.set_yticks(range(len(arms)), arms)
        axes.set(title=title if len(study.metrics) > 1 else "", xlabel=f"test loss minus {against}'s, in nats")
        axes.grid(axis="x")
    panels[0].set_ylim(len(arms) - 0.4, -0.4)
    keys = [(canvas.key(linestyle="-", **_MEAN), "mean and 95% interval"), (canvas.key(**_DOT), "one seed")]
    canvas.legend(figure, keys)
    return figure


def draw_recall(rows: list[Row]) -> Figure:
    """The seeds themselves, since those of one arm may lie at both ends."""
    figure, chance = canvas.new_figure(3.3), {"color": canvas.INK, "linestyle": "--", "linewidth": 0.7}
    panels = figure.subplots(1, len(RECALL), sharey=True)
    for axes, study in zip(panels, RECALL, strict=True):
        ((metric, title),) = study.metrics.items()
        arms = values_of(study, metric, rows)
        for place, seeds in enumerate(list(values.values()) for values in arms.values()):
            heights = [place + 0.6 * ((index + 0.5) / len(seeds) - 0.5) for index in range(len(seeds))]
            axes.plot(seeds, heights, linestyle="none", markersize=3, **_DOT)
            axes.vlines(statistics.fmean(seeds), place - 0.35, place + 0.35, color=_MEAN["color"])
        axes.axvline(study.plan.arms[study.plan.baseline].config.data.chance, **chance)
        axes.set_yticks(range(len(arms)), arms)
        axes.set(title=title, xlabel="test accuracy", xlim=(0, 1.03))
        axes.grid(axis="x")
    panels[0].invert_yaxis()
    mean = canvas.key(marker="|", markersize=8, markeredgewidth=1.2, color=_MEAN["color"])
    canvas.legend(figure, [(mean, "mean"), (canvas.key(**_DOT), "one seed"), (canvas.key(**chance), "chance")])
    return figure


def read_rows() -> list[Row]:
    with SEEDS.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(fresh: list[str]) -> None:
    """Collect the studies with these labels, and keep the rows of the others."""
    old, rows = read_rows(), []
    for study in STUDIES:
        rows += collect(study) if study.label in fresh else [row for row in old if row["study"] == study.label]
    with SEEDS.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    labels = [study.label for study in STUDIES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collect", nargs="*", choices=labels, metavar="STUDY", help=", ".join(labels))
    if (fresh := parser.parse_args().collect) is not None:
        write_rows(fresh or labels)
    rows = read_rows()
    PAGE.write_text(page(rows), encoding="utf-8")
    with canvas.house_style():
        figures = {study.label: draw_differences(study, rows) for study in TEXT} | {"recall": draw_recall(rows)}
        for name, figure in figures.items():
            figure.savefig(IMAGES / f"{name}.png", dpi=160, metadata={"Software": None})


if __name__ == "__main__":
    main()
