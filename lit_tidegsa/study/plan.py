"""A study's plan: every arm's resolved config and costs, with its matches solved. It reads no data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from lit_tidegsa.config.identity import settings_key, unread_keys, users_code
from lit_tidegsa.config.run import PLACEMENT_KEYS, RunConfig
from lit_tidegsa.data.cache import id_count
from lit_tidegsa.data.config import CORPUS_KEYS, DataConfig
from lit_tidegsa.nn.decoder import costs_of
from lit_tidegsa.study.arms import RATE_FACTORS, Draft, expand
from lit_tidegsa.study.contrasts import GridEffect, grid_effects
from lit_tidegsa.study.controls import Costs, Solved, run_costs, solve_matches
from lit_tidegsa.study.measure.plan import Measurement, listed_in, source_of
from lit_tidegsa.study.metrics import LOGGED, MEASURED, known_direction
from lit_tidegsa.study.spec import RATE, Dimension, Study, TuneSpec
from lit_tidegsa.train.warm_start import checked_source
from lit_tidegsa.util.errors import SettingError, UserError, nearest
from lit_tidegsa.util.files import digest

STEPS = "trainer.max_steps"


@dataclass(frozen=True)
class Arm:
    name: str
    config: RunConfig
    costs: Costs
    """The costs of one run. They leave out the training of any pretrained model that it starts from."""
    matches: tuple[Solved, ...]
    own_keys: frozenset[str]
    code: dict[str, str]
    """The source of the user's parts and callbacks, as it was when the arm was planned."""
    source_flops: float | None
    """The FLOPs that trained the model that the arm starts from: 0 if there is none, and None if they are unknown."""

    @functools.cached_property
    def identity(self) -> str:
        """A key that is equal for arms that resolve to the same run, as far as can be told without reading the data."""
        return digest([self.key({}), self.config.data.corpus_settings()])

    def key(self, tuned: dict[str, Any]) -> str:
        return settings_key(self.config.tuned(tuned) if tuned else self.config, self.code)

    def starts_like(self, other: "Arm") -> bool:
        """Whether both start from scratch, or both from the same weights."""
        return self.config.model.start.fingerprint == other.config.model.start.fingerprint


@dataclass(frozen=True)
class Plan:
    study: Study
    """The study with its metric and its search filled in, where the file leaves them to follow from the arms."""
    written: Study
    arms: dict[str, Arm]
    baseline: str
    measurements: list[Measurement]

    @property
    def distinct_arms(self) -> list[Arm]:
        """The arms without duplicates. Arms that resolve to the same config share their runs, and the first is kept."""
        first: dict[str, Arm] = {}
        for arm in self.arms.values():
            first.setdefault(arm.identity, arm)
        return list(first.values())

    @property
    def runs_per_arm(self) -> int:
        """The seeds plus the tuning budget. A search that has to widen takes more runs than this."""
        spec = self.study.spec
        return len(spec.seeds) + (spec.tune.budget if spec.tune else 0)

    @property
    def runs(self) -> int:
        return len(self.distinct_arms) * self.runs_per_arm

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The pairs to compare. Without `compare`, each arm meets the baseline, and each control its target too."""
        if self.study.spec.compare is not None:
            return self.study.spec.compared
        pairs = [(name, self.baseline) for name in self.arms if name != self.baseline]
        for arm in self.arms.values():
            for solved in arm.matches:
                if {arm.name, solved.match.arm} not in map(set, pairs):
                    pairs.append((arm.name, solved.match.arm))
        return pairs

    @functools.cached_property
    def effects(self) -> list[GridEffect]:
        return grid_effects(self.study.spec)

    @property
    def tested(self) -> set[str]:
        """The identities of the arms that are in a comparison or an effect."""
        groups = [*self.pairs, *(one.contrast.arms for one in self.effects)]
        return {self.arms[name].identity for names in groups for name in names}

    @property
    def notes(self) -> list[str]:
        """What a reader of the results should know about the arms."""
        notes, first = [], {arm.identity: arm.name for arm in self.distinct_arms}
        for arm in self.arms.values():
            arch, seq_len = arm.config.model.arch, arm.config.data.seq_len
            if first[arm.identity] != arm.name:
                notes.append(f"{arm.name} resolves to the same config as {first[arm.identity]}, so they run once.")
            elif arm.matches and all(solved.vacuous for solved in arm.matches):
                wanted = " and ".join(f"{solved.match.arm}'s {solved.match.equal}" for solved in arm.matches)
                notes.append(
                    f"{arm.name} is a vacuous control: unmatched, it was already within tolerance of {wanted}."
                )
            if "swa" in arch.mixers and arch.window >= seq_len:
                notes.append(f"{arm.name}: a window of {arch.window} covers all {seq_len} tokens, as attention does.")
        spec, tested = self.study.spec, self.tested
        if spec.compare is not None and (
            idle := [one.name for one in self.distinct_arms if one.identity not in tested]
        ):
            notes.append(f"`compare` leaves out {', '.join(idle)}, which will get no verdict.")
        measured = source_of(spec.metric, self.measurements)
        if measured and spec.tune and source_of(spec.tuning_goal[0], self.measurements) == measured:
            notes.append(f"The arms are tuned and scored on the same items of {measured[1]}, which inflates scores.")
        if spec.direction and known_direction(spec.metric) not in (None, spec.direction):
            notes.append(f"The study is set to {spec.direction} {spec.metric}, which is the reverse of the usual.")
        if spec.tune and spec.tune.direction:
            metric, direction = spec.tuning_goal
            if known_direction(metric) not in (None, direction):
                notes.append(f"The tuning is set to {direction} {metric}, which is the reverse of the usual.")
        if spec.metric != self.written.spec.metric:
            notes.append(f"The arms have different tokenizers, so they are compared on {spec.metric}.")
        return notes


def make_plan(study: Study, known_vocabulary: Callable[[DataConfig], int | None] = lambda _: None) -> Plan:
    """Resolves every arm of a study, solves its matches and checks it.

    `known_vocabulary` may give a tokenizer's size from a record, so that the tokenizer need not be loaded.
    """
    drafts = expand(study)
    size_of = functools.cache(lambda data: known_vocabulary(data) or id_count(data))
    arms: dict[str, Arm] = {}

    def resolve(config: RunConfig) -> RunConfig:
        given, data = config.model.arch.vocab_size, config.data
        needs_no_file = data.task_name or data.tokenizer == "bytes" or data.tokenizer.startswith("bpe:")
        return config.resolved(given if given and not needs_no_file else size_of(data))

    def arm_of(name: str, waiting: tuple[str, ...] = ()) -> Arm:
        if name not in arms:
            draft = drafts[name]
            for target in (match.arm for match in draft.matches):
                if target not in drafts:
                    raise UserError(f"{draft.origin}: match.arm: there is no arm {target!r}. {nearest(target, drafts)}")
                if target in (*waiting, name):
                    raise UserError(f"{study.path}: matches go in a circle: {' → '.join([*waiting, name, target])}")
            targets = [arm_of(match.arm, (*waiting, name)) for match in draft.matches]
            with draft.settings.naming_origins():
                arms[name] = _plan_arm(draft, targets, resolve)
        return arms[name]

    if study.spec.tokens_per_param:
        drafts = expand(_with_budget(study, arm_of(_baseline(study, drafts))))
        arms.clear()
    plan = plan_of(study, {name: arm_of(name) for name in drafts})
    for name, draft in drafts.items():
        with draft.settings.naming_origins():
            _check_against_study(arms[name], draft, plan.study, plan.measurements)
    tune = plan.study.spec.tune
    if tune and (unread := unread_keys(tune.space, *(arm.config for arm in arms.values()))):
        raise UserError(f"{study.path}, tune.space: {unread[0]} has no effect on any arm's model")
    return plan


def plan_of(written: Study, arms: dict[str, Arm]) -> Plan:
    """The plan for arms that are already resolved."""
    study, configs = written, [arm.config for arm in arms.values()]
    baseline = _baseline(study, arms)
    for name in (name for pair in study.spec.compared for name in pair if name not in arms):
        where = f" at size {study.size}" if study.size else ""
        raise UserError(f"{study.path}: compare: there is no arm {name!r}{where}. {nearest(name, arms)}")
    if study.spec.compare == () and not grid_effects(study.spec):
        raise UserError(f"{study.path}: compare: is empty, so nothing would be tested. List a pair of arms")
    if study.spec.tune and not study.spec.tune.space:
        study = study.changed(tune=_default_search(study, arms))
    logs_bpb = all(config.trainer.limit_test_batches is None for config in configs)
    # A margin that was given for the loss would mean something else in bits per byte.
    if not study.states("metric") and not study.spec.margin and logs_bpb and _tokenizers_differ(configs):
        tune = study.spec.tune and dataclasses.replace(study.spec.tune, metric=study.spec.tuning_goal[0])
        study = study.changed(metric="test/bpb", tune=tune)
    return Plan(study, written, arms, baseline, listed_in(study))


def _baseline(study: Study, arms: Collection[str]) -> str:
    baseline = study.spec.baseline or next(iter(arms))
    if baseline not in arms:
        raise UserError(f"{study.path}: baseline: there is no arm {baseline!r}. {nearest(baseline, arms)}")
    return baseline


def _with_budget(study: Study, baseline: Arm) -> Study:
    """Turns `tokens_per_param` into steps. Every arm gets the baseline's, so that a larger arm gets no more data."""
    overrides = RunConfig.flatten(study.overrides)
    if STEPS in overrides | RunConfig.flatten(study.spec.set or {}) or STEPS in baseline.own_keys:
        where = f"sizes.{study.size}: " if study.size else ""
        raise UserError(f"{study.path}: {where}tokens_per_param and {STEPS} both set the budget; keep one")
    tokens = (study.spec.tokens_per_param or 0) * baseline.costs["params"]
    steps = math.ceil(tokens / baseline.config.tokens_per_step)
    return dataclasses.replace(study, overrides=overrides | {STEPS: steps})


def _default_search(study: Study, arms: dict[str, Arm]) -> TuneSpec | None:
    """Returns the default search, which tries the base learning rate, half of it and twice it.

    Where recipes give the arms different base learning rates, every arm tries all their multiples. It returns None if
    an arm sets its own learning rate, because tuning only the others would be unfair, or if a learning rate is 0.
    """
    tune, rates = study.spec.tune, {arm.config.model.optim.lr or 0 for arm in arms.values()}
    assert tune is not None
    if any(RATE in arm.own_keys for arm in arms.values()) or not min(rates):
        return None
    if study.states("tune.trials"):
        raise UserError(f"{study.path}: tune.trials: needs a `space` to search")
    choices = tuple(dict.fromkeys(factor * rate for factor in RATE_FACTORS for rate in sorted(rates)))
    # Every validation logs these two, however little of the split it scores.
    metric = tune.metric or ("val/accuracy" if study.spec.tuning_goal[0] == "val/accuracy" else "val/loss")
    return dataclasses.replace(tune, space={RATE: Dimension(choices=choices)}, metric=metric, trials=len(choices))


def _tokenizers_differ(configs: list[RunConfig]) -> bool:
    """Whether the arms use different tokenizers.

    A BPE is trained on the arm's own text, so one name may give different tokenizers.
    """
    datas = [config.data for config in configs]
    names = {digest(data.corpus_settings()) if data.tokenizer.startswith("bpe:") else data.tokenizer for data in datas}
    return len(names) > 1 and not any(data.task_name for data in datas)


def _plan_arm(draft: Draft, targets: list[Arm], resolve: Callable[[RunConfig], RunConfig]) -> Arm:
    config = resolve(draft.settings.config())
    _check_keys_read(draft, config)
    arm = Arm(draft.name, config, run_costs(config), (), draft.own_keys, users_code(config), _source_flops(config))
    if not draft.matches:
        return arm
    wanted = [_target(draft, arm, other, match.equal) for match, other in zip(draft.matches, targets, strict=True)]
    config, solved = solve_matches(draft, wanted, resolve)
    checked_source(config)
    return dataclasses.replace(arm, config=config, costs=run_costs(config), matches=solved)


def _target(draft: Draft, arm: Arm, other: Arm, quantity: str) -> float:
    """Returns the value of `quantity` that `arm` must reach to match `other`.

    A match on training FLOPs includes the FLOPs of the pretrained models that the two arms start from.
    """
    if quantity != "train_flops" or arm.starts_like(other):
        return other.costs[quantity]
    if arm.source_flops is None or other.source_flops is None:
        unknown = (arm if arm.source_flops is None else other).config.model.start.source
        raise UserError(
            f"{draft.origin}: match: the FLOPs that trained {unknown} are unknown, so they cannot be matched"
        )
    if arm.source_flops >= other.costs[quantity] + other.source_flops:
        raise UserError(f"{draft.origin}: match: its pretrained start alone took more FLOPs than {other.name} has")
    return other.costs[quantity] + other.source_flops - arm.source_flops


def _source_flops(config: RunConfig) -> float | None:
    if (source := checked_source(config)) is None:
        return 0
    origin = source.origin()
    if origin.config is None or origin.config.model.start.fingerprint:
        return None
    return costs_of(source.arch, origin.config.data.seq_len, origin.step * origin.config.tokens_per_step)["train_flops"]


def _check_keys_read(draft: Draft, config: RunConfig) -> None:
    arch = config.model.arch
    names = [part.name for part in (*arch.parts, *config.model.optim.parts)]
    if unread := unread_keys(sorted(draft.own_keys), config):
        raise UserError(
            f"{draft.origin}: {unread[0]} has no effect on this arm's model (parts: {', '.join(names)}; "
            f"tide.banks: {arch.tide.banks}). Remove the key, or turn on the part that reads it"
        )
    if unread := [f"data.{key}" for key in config.data.unread if f"data.{key}" in draft.own_keys]:
        raise UserError(f"{draft.origin}: {unread[0]} has no effect on {config.data.source}; remove the key")


def _check_against_study(arm: Arm, draft: Draft, study: Study, listed: list[Measurement]) -> None:
    """Refuses an arm whose settings conflict with the study's, which would otherwise show only after training."""
    spec, trainer = study.spec, arm.config.trainer
    if trainer.logger is False:
        raise SettingError("trainer.logger", "a study needs its runs in MLflow, so it cannot use false or fast_dev_run")
    if listed and trainer.enable_checkpointing is False:
        raise SettingError("trainer.enable_checkpointing", "is false, and the study's `measure` needs checkpoints")
    for key, metric in spec.goal_metrics.items():
        if metric not in LOGGED and not trainer.callbacks and not source_of(metric, listed):
            hint = "List it under `measure`." if metric.startswith(MEASURED) else nearest(metric, LOGGED)
            raise UserError(f"{study.path}: {key}: no run logs {metric!r}. {hint}")
        for split, limit in {"val": trainer.limit_val_batches, "test": trainer.limit_test_batches}.items():
            if metric.startswith(f"{split}/") and limit == 0:
                remedy = ", which tuning needs. Remove it, or set `tune: false`" if key == "tune.metric" else ""
                raise SettingError(f"trainer.limit_{split}_batches", f"is 0, so no run would log {metric}{remedy}")
    for key, dimension in (spec.tune.space if spec.tune else {}).items():
        origin = f"{study.path}, tune.space"
        if key in draft.own_keys:
            raise UserError(f"{draft.origin}: {key} is also in tune.space, which would overwrite it; keep one")
        if (
            key in PLACEMENT_KEYS
            or key.startswith(("seed_everything", "trainer.limit_", "model.recipe"))
            or key.removeprefix("data.") in CORPUS_KEYS
        ):
            raise UserError(f"{origin}: {key} cannot be tuned")
        for value in dimension.extremes:
            draft.settings.layered({key: value}, origin).config()
            if users_code(tuned := arm.config.tuned({key: value})) != arm.code:
                raise UserError(f"{origin}: {key} changes which of your modules {arm.name} uses; use a grid")
            if run_costs(tuned) != arm.costs:
                raise UserError(f"{origin}: {key} changes {arm.name}'s costs, which must stay as planned; use a grid")
