"""The tables and figures of docs/results.md, from docs/results.csv: python -m benchmarks.results [--collect]

`--collect` first writes that file anew, from `tidegsa report --json` on the runs in ./mlruns.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from lit_tidegsa import canvas
from lit_tidegsa.study.stats import Finding, judge

DOCS = Path(__file__).parents[1] / "docs"
SEEDS, PAGE = DOCS / "results.csv", DOCS / "results.md"
Row = dict[str, str]


class Study(NamedTuple):
    name: str
    size: str
    baseline: str
    margin: float
    """Of the first metric."""
    metrics: dict[str, str]
    """Losses, each with its title."""

    @property
    def label(self) -> str:
        return f"{self.name}-{self.size}"


STUDIES = [Study("tide-controls", "sotu", "tide", 0.01, {"test/loss": "all tokens", "test/loss_rare": "rare tokens"})]


def collect(study: Study) -> list[Row]:
    rows = []
    for metric in study.metrics:
        command = [sys.executable, "-m", "lit_tidegsa", "report", f"sweeps/{study.name}.yaml", "--size", study.size]
        report = json.loads(subprocess.check_output([*command, "--metric", metric, "--json"]))
        if unfinished := [one["arm"] for one in report["comparisons"] if one["p"] is None]:
            sys.exit(f"{study.label}: {', '.join(unfinished)} cannot be compared on {metric}; see `tidegsa report`")
        for name, arm in report["arms"].items():
            facts = {"study": study.label, "arm": name, "params": arm["params"], "lr": arm["tuned"]["model.optim.lr"]}
            rows += [facts | {"metric": metric, "seed": seed, "value": f"{x:.6f}"} for seed, x in arm["values"].items()]
    return rows


def values_of(study: Study, metric: str, rows: list[Row]) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        if (row["study"], row["metric"]) == (study.label, metric):
            found.setdefault(row["arm"], {})[row["seed"]] = float(row["value"])
    return found


def compared(study: Study, metric: str, rows: list[Row]) -> dict[str, tuple[list[float], Finding]]:
    """Each other arm less the baseline, seed by seed, and what the report says of that."""
    arms = values_of(study, metric, rows)
    base = arms.pop(study.baseline)
    differences = [[arm[seed] - base[seed] for seed in base] for arm in arms.values()]
    margin = study.margin if metric == next(iter(study.metrics)) else None
    findings = judge(differences, [None] * len(arms), margin=margin)
    return dict(zip(arms, zip(differences, findings, strict=True), strict=True))


def table(study: Study, rows: list[Row]) -> str:
    head, cells = ["arm", "parameters", "tuned rate"], {}
    for row in (row for row in rows if row["study"] == study.label):
        cells[row["arm"]] = [f"`{row['arm']}`", f"{int(row['params']) / 1e6:.2f}M", row["lr"]]
    for metric, title in study.metrics.items():
        head += [f"loss, {title}", f"less `{study.baseline}`, 95% CI"]
        comparisons = compared(study, metric, rows)
        for arm, values in values_of(study, metric, rows).items():
            one = comparisons[arm][1] if arm in comparisons else None
            gap = f"{one.diff:+.3f} [{one.ci[0]:+.3f}, {one.ci[1]:+.3f}], {one.verdict}" if one else ""
            cells[arm] += [f"{statistics.fmean(values.values()):.3f}", gap]
    rule = ["---", "--:", "--:", *["--:", "---"] * len(study.metrics)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, rule, *cells.values()))


def page(rows: list[Row]) -> str:
    """docs/results.md, with each study's table between its two marks."""
    text = PAGE.read_text(encoding="utf-8")
    for study in STUDIES:
        text = re.sub(rf"(?s)(?<=<!-- {study.label} -->\n).*?(?=<!-- end -->)", f"\n{table(study, rows)}\n", text)
    return text


def draw(study: Study, rows: list[Row]) -> None:
    with canvas.house_style():
        figure = canvas.new_figure(2.5)
        panels = figure.subplots(1, len(study.metrics), sharey=True, squeeze=False)[0]
        dot, mean = {"marker": "o", "color": canvas.GREY, "alpha": 0.5}, {"marker": "D", "color": canvas.COLOURS[0]}
        for axes, (metric, title) in zip(panels, study.metrics.items(), strict=True):
            comparisons = compared(study, metric, rows)
            for place, (differences, finding) in enumerate(comparisons.values()):
                axes.plot(differences, [place + 0.25] * len(differences), linestyle="none", markersize=3, **dot)
                axes.errorbar(finding.diff, place, xerr=finding.ci[1] - finding.diff, markersize=4, **mean)
            axes.axvline(0, color=canvas.INK, linewidth=0.7)
            axes.set_yticks(range(len(comparisons)), comparisons)
            axes.set(title=title, xlabel=f"test loss less {study.baseline}'s, in nats")
            axes.grid(axis="x")
        panels[0].invert_yaxis()
        keys = [(canvas.key(linestyle="-", **mean), "mean and 95% interval"), (canvas.key(**dot), "one seed")]
        canvas.legend(figure, keys)
        figure.savefig(DOCS / "images" / f"{study.label}.png", dpi=160, metadata={"Software": None})


def read_rows() -> list[Row]:
    with SEEDS.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collect", action="store_true")
    if parser.parse_args().collect:
        rows = [row for study in STUDIES for row in collect(study)]
        with SEEDS.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    rows = read_rows()
    PAGE.write_text(page(rows), encoding="utf-8")
    for study in STUDIES:
        draw(study, rows)


if __name__ == "__main__":
    main()
