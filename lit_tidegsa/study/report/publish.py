"""What `tidegsa report` does."""

import json

from lit_tidegsa.console import stdout
from lit_tidegsa.errors import UserError
from lit_tidegsa.study.report.terminal import print_findings
from lit_tidegsa.study.results import gather
from lit_tidegsa.study.spec import Direction, Study
from lit_tidegsa.train.tracking import Store, runs_folder, store_exists


def publish(study: Study, metric: str | None = None, direction: Direction | None = None, as_json: bool = False) -> None:
    store = Store() if store_exists() else None
    results = gather(study, store, metric, direction) if store else None
    if store is None or results is None:
        raise UserError(
            f"{study.path}: {store.address if store else runs_folder()} has no runs of {study.title} as it now reads. "
            "Run `tidegsa sweep` first, from this folder"
        )
    if as_json:
        print(json.dumps(results.to_json(), indent=1))
    else:
        print_findings(stdout(), results)
