"""What a reader of a report needs to know beside the numbers."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping

from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.config.run import StartConfig
from lit_tidegsa.study.jobs import Jobs
from lit_tidegsa.study.stored import versions
from lit_tidegsa.study.stored.experiment import Experiment, fingerprint_now, key_now
from lit_tidegsa.study.verdicts.arm_results import ArmResult
from lit_tidegsa.tracking.tags import ACCEPTED_TAG, KEPT_SCORES_TAG
from lit_tidegsa.train.warm_start import open_source
from lit_tidegsa.util import user_code
from lit_tidegsa.util.errors import UserError

_SMALLEST_SPIKE = 0.5
"""The smallest jump of the training loss that counts as a spike, in nats."""
_SPIKE_DEVIATIONS = 8
_ROWS_BEFORE = 3


def changes_since(jobs: Jobs, arms: Mapping[str, ArmResult]) -> list[str]:
    """Returns a sentence for each input that has changed since the runs were made.

    One that cannot be reached counts as unchanged.
    """
    done = [one for one in arms.values() if one.runs]
    noted = {one.arm.config.data: one.data for one in done if "corpus_key" in one.data}
    data = {config.source for config, note in noted.items() if fingerprint_now(config, note) != note["fingerprint"]}
    data |= {one.name for one in jobs.plan.measurements if (key := jobs.key_of(one)) and key_now(one, key) != key}
    then = {module: source for one in done for module, source in one.arm.code.items()}
    now = user_code.sources(f"{module}.any" for module in then)
    starts = {(one.arm.config.model.start, one.arm.config.model.arch.part_names) for one in done}
    changed = {
        "data": data,
        "code": {module for module in then if now.get(module, then[module]) != then[module]},
        "a pretrained start": {str(start.source) for start, mixers in starts if _has_other_weights(start, mixers)},
    }
    return [
        f"This report describes {what} that has since changed: {', '.join(sorted(names))}. Sweep again to update it."
        for what, names in changed.items()
        if names
    ]


def _has_other_weights(start: StartConfig, mixers: tuple[str, ...]) -> bool:
    try:
        return start.source is not None and open_source(start.source, mixers).fingerprint != start.fingerprint
    except UserError:
        return False


def cautions(jobs: Jobs, arms: Mapping[str, ArmResult], experiment: Experiment) -> list[str]:
    distinct = {arm.name: arms[arm.name] for arm in jobs.plan.distinct_arms}
    return [*_code(arms), *_data(arms), *_spikes(distinct, experiment), *_runs(jobs, arms), *jobs.plan.notes]


def spike(loss: Mapping[int, float], highest: Mapping[int, float], untrained: float) -> tuple[int, float] | None:
    """Returns the step and size of the training loss's largest jump above its recent level, or None if it is noise.

    Args:
        loss: The loss at each logged step.
        highest: The highest loss since the logged step before, where the run has that.
        untrained: The level before the first step.
    """
    values = list(loss.values())
    # The changes between neighbouring rows, minus their trend, give the batch noise even where a few are spikes.
    moves = [later - earlier for earlier, later in itertools.pairwise(values)]
    trend = statistics.median(moves) if moves else 0
    noise = 1.4826 * statistics.median(abs(move - trend) for move in moves) / math.sqrt(2) if moves else 0
    jumps = [
        (
            highest.get(step, value)
            - statistics.median([untrained, *values][max(0, row + 1 - _ROWS_BEFORE) : row + 1]),
            step,
        )
        for row, (step, value) in enumerate(loss.items())
    ]
    size, step = max(jumps, default=(0, 0))
    return (step, size) if size > max(_SMALLEST_SPIKE, _SPIKE_DEVIATIONS * noise) else None


def _spikes(arms: Mapping[str, ArmResult], experiment: Experiment) -> Iterator[str]:
    run_ids = [run.id for one in arms.values() for run in one.runs.values()]
    losses, highest = (experiment.histories(run_ids, metric) for metric in ("train/loss", "train/loss_max"))
    for name, one in arms.items():
        config, found = one.arm.config, []
        for seed, run in one.runs.items():
            first = next(iter((highest[run.id] or losses[run.id]).values()), 0)
            untrained = first if config.model.start.fingerprint else math.log(config.model.arch.vocab_size or 1)
            if jump := spike(losses[run.id], highest[run.id], untrained):
                found.append(f"seed {seed} (by {jump[1]:.1f} nats, near step {jump[0]})")
        if found:
            yield f"{name}: the training loss spiked on {', '.join(found)}."


def _code(arms: Mapping[str, ArmResult]) -> Iterator[str]:
    runs = [(name, run) for name, one in arms.items() for run in one.runs.values()]
    accepted = dict.fromkeys(name for name, run in runs if {ACCEPTED_TAG, KEPT_SCORES_TAG} & {*run.tags})
    if accepted:
        yield f"Runs of {', '.join(accepted)} were made by other code, and were accepted with --keep-old-runs."
    if names := dict.fromkeys(name for name, run in runs if versions.version_of(run) not in (None, code_digest())):
        yield (
            f"Runs of {', '.join(names)} were trained by other code than is installed now. "
            "`tidegsa sweep --retrain` trains them again."
        )
    if names := dict.fromkeys(name for name, run in runs if versions.is_unverified(run)):
        yield f"Runs of {', '.join(names)} were stored without the modules that their parts import."


def _data(arms: Mapping[str, ArmResult]) -> Iterator[str]:
    """Yields the cautions about the arms' data. Arms with the same caution share a sentence."""
    found: dict[str, list[str]] = {}
    for name, one in arms.items():
        for fact in _data_facts(one) if one.runs else ():
            found.setdefault(fact, []).append(name)
    for fact, names in found.items():
        yield f"{'Every arm' if len(names) == len(arms) > 1 else ', '.join(names)}: {fact}."


def _data_facts(one: ArmResult) -> Iterator[str]:
    config, run = one.arm.config, next(iter(one.runs.values()))
    if tokens := int(run.params.get("data.train_tokens", 0)):
        passes = config.trainer.max_steps * config.data.batch_size / max(1, (tokens - 1) // config.data.seq_len)
        if passes > 1:
            yield f"the training data is repeated ({passes:.2f} passes), which favours a model that memorises"
    for split, share in one.data.get("overlap", {}).items():
        if share:
            yield f"{_percent(share)} of the {split} text is also in the training text"
    if (source := config.model.start.source) is not None:
        shares = one.data.get("source_overlap")
        if shares is None:
            yield f"it is not known whether {source} was trained on the held-out text"
        for split, share in (shares or {}).items():
            if share:
                yield f"{_percent(share)} of the {split} text is in the text that {source} was trained on"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _runs(jobs: Jobs, arms: Mapping[str, ArmResult]) -> Iterator[str]:
    for name, one in arms.items():
        for job in (*jobs.tuning(one.arm), *jobs.wanted(one.arm)):
            yield from (f"{job.name}: {failure}." for failure in jobs.failed_measurements(job))
        if retries := jobs.retries(one.arm):
            yield f"{name}: {retries} of its final runs diverged and were trained again, which favours it."
        for edge in one.edges:
            yield (
                f"{name}: the best {edge} of the values tried, so no verdict can call this arm worse or equivalent. "
                "Raise `tune.widen`."
            )
