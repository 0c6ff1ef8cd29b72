"""Every file of a report. Importing this imports matplotlib."""

from collections.abc import Mapping

from lit_tidegsa.study.collect import Findings
from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.report import (
    effect_figures,
    formats,
    ladder_figures,
    page,
    state_figure,
    tables,
    training_figures,
)
from lit_tidegsa.study.report.series import loss_curves
from lit_tidegsa.study.report.tables import ReportTable
from lit_tidegsa.study.results import Results
from lit_tidegsa.util.canvas import Picture, house_style

_TABLES = {
    "comparisons": tables.comparisons,
    "effects": tables.effects,
    "arms": tables.arms,
    "costs": tables.costs,
    "failures": tables.failures,
    "trained": tables.trained,
}

_Parts = tuple[dict[str, ReportTable], list[Picture | None]]


def report_files(findings: Findings, all_sizes: list[Results], links: Mapping[str, str]) -> dict[str, bytes]:
    """Returns the content of each report file, by relative path. A table or figure with nothing to show is left out.

    `all_sizes` holds the sizes that the report on one size sets side by side.
    """
    with house_style():
        made, drawn = _of_ladder(findings) if isinstance(findings, Ladder) else _of_size(findings, all_sizes)
    made = {name: table for name, table in made.items() if table.rows}
    pictures = [picture for picture in drawn if picture]

    files = {"report.html": page.render(findings, made, pictures, links).encode()}
    for name, table in made.items():
        files |= {f"tables/{name}.{suffix}": write(table).encode() for suffix, write in formats.WRITERS.items()}
    for picture in pictures:
        files |= {f"figures/{picture.name}.svg": picture.svg, f"figures/{picture.name}.pdf": picture.pdf}
    return files


def _of_size(results: Results, all_sizes: list[Results]) -> _Parts:
    made = {name: make(results) for name, make in _TABLES.items()}
    if len(all_sizes) > 1:
        made["sizes"] = tables.sizes(all_sizes)
    return made, [
        effect_figures.forest(results),
        effect_figures.grid_effects(results),
        effect_figures.sizes(all_sizes),
        state_figure.state(results),
        training_figures.losses(results, *loss_curves(results)),
        effect_figures.deciles(results),
        *training_figures.tuning(results),
    ]


def _of_ladder(ladder: Ladder) -> _Parts:
    made = {name: tables.stacked(make, list(ladder.sizes.values())) for name, make in _TABLES.items()}
    made |= {"trends": tables.trends(ladder), "scaling": tables.scaling(ladder)}
    pictures = [ladder_figures.loss_by_compute(ladder), ladder_figures.trends(ladder)]
    return made, [*pictures, effect_figures.grid_effects(ladder.top)]
