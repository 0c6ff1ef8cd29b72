"""Which checkpoints a sweep deletes. A run has one, which it replaces as it goes."""

import contextlib
import functools
from typing import NamedTuple

from lit_tidegsa.study.jobs import Job
from lit_tidegsa.study.plan import Arm, Plan, make_plan
from lit_tidegsa.study.spec import RATE, Study
from lit_tidegsa.study.stored.design import Design
from lit_tidegsa.tracking.store import Run, run_folder
from lit_tidegsa.util.errors import UserError


class KeepPolicy(NamedTuple):
    """What one size of one study file says about checkpoints."""

    policy: str | None
    seeds: tuple[int, ...]

    def keeps(self, job: Job) -> bool:
        if job.trial is not None:
            return self.policy == "all"
        return job.seed in {"none": (), "first-seed": self.seeds[:1]}.get(self.policy or "final", self.seeds)


class Retention:
    """Deletes the checkpoints that no study keeps.

    Sizes and study files of one name share their runs, so a checkpoint stays while any of them keeps it.
    """

    def __init__(self, plan: Plan, designs: list[Design]) -> None:
        self._study = plan.written
        latest = {(design.file, design.size): design for design in designs}
        self._other_files = [design for design in latest.values() if design.file != self._study.place]
        self._arms = functools.cache(self._arms_of)

    def prune(self, job: Job, run: Run) -> int:
        """Deletes a finished job's checkpoint unless it is kept, and no other file. Returns the bytes freed."""
        freed, paths = 0, list(run_folder(run.id).glob("last.ckpt*"))
        for path in paths if paths and not self._is_kept(job) else []:
            with contextlib.suppress(FileNotFoundError):  # Another launcher was quicker.
                size = path.stat().st_size
                path.unlink()
                freed += size
        return freed

    def _is_kept(self, job: Job) -> bool:
        if _policy_of(self._study).keeps(job):
            return True
        for design in self._other_files:
            policy = KeepPolicy(design.keep_checkpoints, tuple(design.seeds))
            if policy.keeps(job) and _share_runs(job, list(design.resolved_arms().values())):
                return True
        vocabulary = job.arm.config.model.arch.vocab_size
        for size in self._study.spec.sizes.keys() - {self._study.size}:
            try:
                if _policy_of(self._study.at(size)).keeps(job) and _share_runs(job, self._arms(size, vocabulary)):
                    return True
            except UserError:  # A size that cannot be planned here may still have these runs.
                return True
        return False

    def _arms_of(self, size: str, vocabulary: int | None) -> list[Arm]:
        """Plans another size's arms. Arms that share runs have one vocabulary, so no tokenizer need be fetched."""
        return list(make_plan(self._study.at(size), lambda _: vocabulary).arms.values())


def _policy_of(study: Study) -> KeepPolicy:
    return KeepPolicy(study.spec.keep_checkpoints, study.spec.seeds)


def _share_runs(job: Job, arms: list[Arm]) -> bool:
    """Whether tuning could give one of the arms the job's settings. Data is ignored: one text may have two paths."""
    tuned = job.tuned | {RATE: job.config.model.optim.lr}
    return job.arm.key(tuned) in {arm.key(tuned) for arm in arms}
