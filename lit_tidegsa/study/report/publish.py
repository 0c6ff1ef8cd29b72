"""What `tidegsa report` does."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lit_tidegsa.study.collect import Findings, by_size, collect, stored_for
from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.report.links import log_views
from lit_tidegsa.study.report.notation import file_name
from lit_tidegsa.study.report.terminal import print_findings, print_places
from lit_tidegsa.study.results import Results, gather
from lit_tidegsa.study.spec import Study
from lit_tidegsa.study.stored.bundle import Bundle
from lit_tidegsa.study.stored.experiment import Experiment
from lit_tidegsa.tracking.store import Store, named_lock, runs_folder
from lit_tidegsa.tracking.tags import ROLE_TAG, STUDY_KEY_TAG
from lit_tidegsa.util.console import log, stdout
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest, replacing
from lit_tidegsa.util.redaction import without_secrets


def publish(
    sizes: list[Study],
    metric: str | None = None,
    direction: Direction | None = None,
    as_json: bool = False,
    against: str | None = None,
    experiment: Experiment | None = None,
) -> None:
    """Prints the findings, writes the page, tables and figures, and logs those to MLflow.

    `sizes` holds one size, or all the sizes of a ladder. The runs come from `experiment`, by default from the MLflow
    store. With `as_json`, it prints JSON and does nothing else.
    """
    experiment = experiment or stored_for(sizes[0])
    findings = collect(sizes, experiment, metric, direction, against)
    if as_json:
        print(json.dumps(findings.to_json(), indent=1))
        return
    console = stdout()
    print_findings(console, findings)

    from lit_tidegsa.study.report.files import report_files

    scope = "whole ladder" if isinstance(findings, Ladder) else sizes[0].size
    view = [by_size(findings)[0].metric, *filter(None, [direction, against and f"against {against}"])]
    name, store = file_name(sizes[0].spec.name, scope or "", *view), experiment.store
    links: dict[str, str] = {}
    if store is None:
        assert isinstance(experiment, Bundle)
        _write(folder := experiment.folder / "recomputed" / name, report_files(findings, [], links))
    else:
        with _as_a_warning("the verdicts are"), named_lock("reports"):
            links = log_views(findings, store, ", ".join(filter(None, [scope, *view])))
        files = report_files(findings, [] if against else _all_sizes(findings), links)
        with named_lock("reports"):
            _write(folder := runs_folder() / "reports" / name, files)
            with _as_a_warning("the report is"):
                _log(store, experiment.id, scope, folder, file_name(*view))
    print_places(console, folder / "report.html", links)


def _all_sizes(results: Findings) -> list[Results]:
    """Returns the results at each size of the study that has runs, for the report on one of them.

    A size that was never started is not even planned, because planning may download its tokenizer.
    """
    if isinstance(results, Ladder):
        return []
    study, experiment = results.plan.written, results.experiment
    started = {run.tags.get("size") for run in experiment.runs}
    found: list[Results | None] = []
    for size in study.spec.sizes:
        if size == study.size:
            found.append(results)
        elif size in started:
            try:
                found.append(gather(study.at(size), experiment, results.metric, results.direction))
            except UserError as error:
                log.warning(f"the page leaves out size {size}: {error}")
    return [one for one in found if one]


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Writes the report's files. It removes any other table or figure, so that an old one cannot pass as current."""
    try:
        for name, content in files.items():
            with replacing(folder / name) as file:
                file.write(content)
        for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if path.is_file() and path.relative_to(folder).as_posix() not in files:
                path.unlink()
    except OSError as error:
        raise UserError(f"cannot write the report to {folder}: {error}") from None


def _log(store: Store, experiment_id: str, scope: str | None, folder: Path, name_in_run: str) -> None:
    """Logs the report to MLflow, in one run per size or ladder, with a folder for each metric."""
    key = digest(["report", scope])
    tags = {ROLE_TAG: "report", STUDY_KEY_TAG: key} | ({"size": scope} if scope else {})
    known = store.runs(experiment_id, key)
    run_id = (
        known[0].id if known else store.new_folder_run(experiment_id, f"report ({scope})" if scope else "report", tags)
    )
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        shutil.copytree(folder, Path(staging) / name_in_run)
        store.log_folder(run_id, Path(staging))


@contextlib.contextmanager
def _as_a_warning(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each artifact store has its own errors, and a reader may have no right to write.
        log.warning(f"{subject} not in MLflow: {without_secrets(str(error))}")
