"""Reads a bundle: a folder that stands in for a study's MLflow experiment. It imports and opens nothing outside it."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lit_tidegsa.study.jobs import Jobs
from lit_tidegsa.study.plan import Plan, plan_of
from lit_tidegsa.study.spec import Study, read_sizes, read_study
from lit_tidegsa.study.stored.defaults import former_defaults
from lit_tidegsa.study.stored.design import Design
from lit_tidegsa.study.stored.experiment import Experiment
from lit_tidegsa.tracking.store import Run
from lit_tidegsa.util.errors import UserError, nearest

FORMAT = 1
MANIFEST, STUDY, RECORDS, SCORES, CURVES = "bundle.json", "study.yaml", "records.json", "scores.csv", "curves.csv"


def design_path(number: int) -> str:
    return f"designs/{number}.json"


class Bundle(Experiment):
    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder = folder
        scores: dict[str, dict[str, float]] = {}
        for row in self._rows(SCORES):
            scores.setdefault(row["run_id"], {})[row["metric"]] = float(row["value"])
        self._curves: dict[tuple[str, str], dict[int, float]] = {}
        for row in self._rows(CURVES):
            self._curves.setdefault((row["run_id"], row["metric"]), {})[int(row["step"])] = float(row["value"])
        records = self._json(RECORDS)
        runs = [Run(x["id"], "bundle", x["tags"], x["params"], scores.get(x["id"], {})) for x in records["runs"]]
        super().__init__("bundle", records["notes"], runs)
        self._designs = {
            one["size"]: [Design.from_content(self._json(design_path(n)), str(folder)) for n in one["designs"]]
            for one in manifest["sizes"]
        }
        self._changes = {one["size"]: list(one["changes"]) for one in manifest["sizes"]}

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        if not (folder / MANIFEST).is_file():
            raise UserError(
                f"{folder}: is a folder with no {MANIFEST}. Name a study file, or what `tidegsa bundle` wrote"
            )
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(f"{folder}: is a bundle from a later release of lit_tidegsa; upgrade it")
            return cls(folder, manifest)
        except UserError:
            raise
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}. The bundle is incomplete") from None
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            raise UserError(f"{folder}: a file of the bundle was edited and cannot be read ({error!r})") from None

    def sizes(self, chosen: Sequence[str]) -> list[Study]:
        """Returns the study at the chosen sizes, by default at all that the bundle has."""
        held = [size for size in self._designs if size is not None]
        for size in (size for size in chosen if size not in held):
            raise UserError(f"{self.folder}: has no size {size!r}. {nearest(size, held) if held else ''}".strip())
        return read_sizes(self.folder / STUDY, chosen or held) if held else [read_study(self.folder / STUDY)]

    def histories(self, run_ids: Sequence[str], key: str) -> dict[str, dict[int, float]]:
        return {run_id: self._curves.get((run_id, key), {}) for run_id in run_ids}

    def jobs_as_meant(self, study: Study, plan_for: Callable[[Study], Plan], as_now: bool = False) -> Jobs:
        design = self._designs[study.size][-1]
        return self.jobs(plan_of(study.with_defaults(former_defaults(design.defaults)), design.resolved_arms()))

    def history(self, jobs: Jobs) -> list[Design]:
        return self._designs[jobs.plan.study.size]

    def changes_when_bundled(self, size: str | None) -> list[str]:
        return self._changes[size]

    def _migrate(self, jobs: Jobs) -> None:
        """The runs were migrated before they were written."""

    def _json(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())

    def _rows(self, name: str) -> Iterator[dict[str, str]]:
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):  # A name that looks like a formula was written behind an apostrophe.
                yield row | {"metric": row["metric"].removeprefix("'")}
