"""Which checkpoints a sweep deletes. A run has one, which it replaces as it goes."""

from lit_tidegsa.study.jobs import ATTEMPTS_TAG, Job
from lit_tidegsa.study.spec import StudySpec
from lit_tidegsa.train.tracking import Run, run_folder


def is_kept(spec: StudySpec, job: Job, run: Run) -> bool:
    """Of a job that needs no more work. By default, a run from a release that kept every checkpoint keeps its own."""
    policy = spec.keep_checkpoints or ("final" if ATTEMPTS_TAG in run.tags else "all")
    final = job.trial is None
    return {"all": True, "final": final, "first-seed": final and job.seed == spec.seeds[0], "none": False}[policy]


def prune(spec: StudySpec, job: Job, run: Run) -> int:
    """Returns the bytes freed. Files that a user's own callback wrote are left alone."""
    freed = 0
    for path in [] if is_kept(spec, job, run) else run_folder(run.id).glob("last.ckpt*"):
        try:
            size = path.stat().st_size
            path.unlink()
        except FileNotFoundError:  # Another launcher was quicker.
            continue
        freed += size
    return freed
