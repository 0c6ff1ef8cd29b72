"""The migration of MLflow runs of format 1, whose keys were made another way.

Those keys held how often a run logged and validated, the one module that defines a user's mixer, and for a tuning trial
its number in the search. Each such run is found by its former key and given today's.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from lit_tidegsa.config.identity import INERT_KEYS, format_1_key
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.study.jobs import RESULTS, Jobs
from lit_tidegsa.study.plan import Arm
from lit_tidegsa.study.stored.design import Design
from lit_tidegsa.tracking.store import Run
from lit_tidegsa.tracking.tags import (
    ARM_TAG,
    CODE_TAG,
    GROUP_TAG,
    REUSED_TAG,
    ROLE_TAG,
    SEEDS_TAG,
    STUDY_KEY_TAG,
    TUNED_TAG,
    UNVERIFIED_TAG,
)
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.files import digest


def new_tags(jobs: Jobs, runs: list[Run]) -> dict[str, dict[str, str]]:
    """The tags to set on each run of format 1 that belongs to an arm of the plan, by run id."""
    old = [run for run in runs if run.format == 1 and ARM_TAG not in run.tags and TUNED_TAG in run.tags]
    finals = [run for run in old if run.tags[ROLE_TAG] == "final"]
    by_key = {run.tags[STUDY_KEY_TAG]: run for run in reversed(old)}
    inert = {json.dumps({k: json.loads(run.params[k]) for k in INERT_KEYS if k in run.params}) for run in old}
    tuned = [json.loads(text) for text in {run.tags[TUNED_TAG] for run in finals}]
    seeds = {int(run.tags["seed"]) for run in finals}

    found: dict[str, dict[str, str]] = {}
    for arm, frequencies in itertools.product(jobs.plan.distinct_arms, map(json.loads, sorted(inert))):
        if arm.config.trainer.callbacks:  # Then these settings still tell runs apart.
            frequencies = {}
        with contextlib.suppress(SettingError):  # A part that is gone, or another arm's tuned setting.
            hashed = {find(part).__module__ for part in arm.config.model.arch.imported_parts}
            tags = {ARM_TAG: jobs.arm_id(arm)} | ({UNVERIFIED_TAG: "true"} if arm.code.keys() - hashed else {})
            keys = itertools.chain(
                _trials(jobs, arm, frequencies, by_key), _finals(jobs, arm, frequencies, tuned, seeds)
            )
            found |= {by_key[then].id: tags | {STUDY_KEY_TAG: now} for then, now in keys if then in by_key}
    return found


def _finals(
    jobs: Jobs, arm: Arm, frequencies: dict[str, Any], tuned: list[dict[str, Any]], seeds: set[int]
) -> Iterator[tuple[str, str]]:
    """Yields the former and the present key of each final run that the arm may have."""
    for settings in tuned:
        with contextlib.suppress(SettingError):
            key = format_1_key(arm.config.tuned(settings | frequencies))
            yield from (
                (digest([key, jobs.fingerprint(arm), seed]), jobs.final_key(arm, settings, seed)) for seed in seeds
            )


def _trials(jobs: Jobs, arm: Arm, frequencies: dict[str, Any], by_key: dict[str, Run]) -> Iterator[tuple[str, str]]:
    """Yields the former and the present key of each tuning trial that the arm has."""
    if (tune := jobs.plan.written.spec.tune) is None or not tune.space:
        return
    block = {key: tune.to_dict()[key] for key in ("space", "trials", "metric", "direction", "sampler", "prune", "seed")}
    metric, key = jobs.spec.tuning_goal[0], format_1_key(arm.config.updated(frequencies))
    scorer = [jobs.key_of(measurement)] if (measurement := jobs.measurement_of(metric)) else []
    group = digest([key, jobs.fingerprint(arm), [block, list(tune.space), jobs.spec.tuning_goal, *scorer]])
    for number in range(tune.budget):
        if run := by_key.get(then := digest([group, number])):
            yield then, jobs.trial_key(arm, number, json.loads(run.tags[TUNED_TAG]))


def presumed_design(now: Design, jobs: Jobs, runs: list[Run]) -> Design | None:
    """Infers a design for runs that were stored without one, from today's file and the runs' seeds and arms.

    Returns None if the plan's arms have no such run.
    """

    def setting(run: Run) -> list[str | None]:
        return [run.params.get("data.fingerprint"), *map(run.tags.get, ("size", CODE_TAG, SEEDS_TAG))]

    own = [run for run in jobs.arms_runs() if run.tags[ROLE_TAG] == "final" and run.ending in RESULTS]
    own = [run for run in own if REUSED_TAG not in run.tags]  # Copies are made just before the first design.
    if not own:
        return None
    first = next((run for run in own if run.tags.get("size") == now.size), None)
    beside = [run for run in runs if first and run.format == 1 and setting(run) == setting(first)]
    gone = {
        run.tags["arm"]: {"id": run.tags[GROUP_TAG]}
        for run in beside
        if run.tags[ROLE_TAG] == "final" and ARM_TAG not in run.tags and run.tags["arm"] not in now.arms
    }
    if any(run.format == 1 for run in own):  # That release had none of these.
        now = dataclasses.replace(now, looks=None, effects=[], ladder=[])
    return dataclasses.replace(
        now,
        inputs="",
        arms=now.arms | gone,
        pairs=now.pairs + [[name, jobs.plan.baseline] for name in gone],
        seeds=json.loads(first.tags[SEEDS_TAG]) if first else now.seeds,
        seen=[],
    )
