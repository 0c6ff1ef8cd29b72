"""Opens a study's results, from its MLflow store or from a bundle."""

from collections.abc import Sequence
from pathlib import Path

from lit_tidegsa.study.ladder import Ladder, ladder_of
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.results import Results, gather
from lit_tidegsa.study.spec import Study, is_ladder, read_sizes
from lit_tidegsa.study.stored.bundle import Bundle
from lit_tidegsa.study.stored.experiment import Experiment
from lit_tidegsa.tracking.store import Store, runs_folder, store_exists
from lit_tidegsa.util.errors import UserError

Findings = Results | Ladder
"""What one report is about."""


def open_study(path: Path, sizes: Sequence[str] = ()) -> tuple[list[Study], Experiment]:
    """Returns the chosen sizes of a study file or of a bundle's folder, and the runs that are stored for it."""
    if path.is_dir():
        bundle = Bundle.open(path)
        return bundle.sizes(sizes), bundle
    studies = read_sizes(path, sizes)
    return studies, stored_for(studies[0])


def stored_for(study: Study) -> Experiment:
    return Experiment.read(Store() if store_exists() else None, study.spec.name)


def questions(sizes: list[Study]) -> list[list[Study]]:
    """Groups sizes by the report that they get: a ladder has one, and any other size its own."""
    return [sizes] if is_ladder(sizes) else [[size] for size in sizes]


def collect(
    sizes: list[Study],
    experiment: Experiment,
    metric: str | None = None,
    direction: Direction | None = None,
    against: str | None = None,
) -> Findings:
    """Returns the results for one group of sizes from `questions`: a single size, or a ladder."""
    each = [gather(study, experiment, metric, direction, against) for study in sizes] if experiment.id else []
    if not (started := list(filter(None, each))):
        place = experiment.store.address if experiment.store else runs_folder()
        title = sizes[0].spec.name if sizes[1:] else sizes[0].title
        raise UserError(
            f"{sizes[0].path}: {place} has no runs of {title} as it now reads. "
            "Run `tidegsa sweep` first, from this folder"
        )
    return ladder_of(started) if is_ladder(sizes) else started[0]


def by_size(findings: Findings) -> list[Results]:
    return list(findings.sizes.values()) if isinstance(findings, Ladder) else [findings]
