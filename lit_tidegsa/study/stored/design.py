"""A study's design as each sweep stores it in MLflow: the comparisons, the arms, and the results that existed by then.

An edit of the study file gives a new version, and the earlier ones stay. A report takes its arms from the design, so it
needs neither the user's parts nor the models that arms start from.
"""

import base64
import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lit_tidegsa.config.absent import stored_config
from lit_tidegsa.study.arms import shared_by_arms
from lit_tidegsa.study.contrasts import Contrast
from lit_tidegsa.study.controls import Solved
from lit_tidegsa.study.jobs import Jobs
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.plan import Arm
from lit_tidegsa.study.spec import Match, Study
from lit_tidegsa.study.stored.defaults import present_defaults
from lit_tidegsa.tracking.store import Run, Store
from lit_tidegsa.tracking.tags import DESIGN_TAG, ROLE_TAG
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.redaction import redacted

FORMAT = 2
ROLE = "design"
_PIECE = 4800


@dataclass(frozen=True)
class Design:
    file: str
    size: str | None
    study: dict[str, Any]
    """The content of the file."""
    sizes: dict[str, dict[str, Any]]
    """The seeds, metric, direction, margin, baseline and arms of each size in the file.

    They let a size count as declared before its own first sweep.
    """
    inputs: str
    """A digest of the parts of the study file that decide the arms."""
    defaults: dict[str, Any]
    arms: dict[str, dict[str, Any]]
    sources: dict[str, str]
    """The user's modules, by name."""
    pairs: list[list[str]]
    metric: str
    direction: Direction | None
    margin: float | None
    seeds: list[int]
    is_tuned: bool
    keep_checkpoints: str | None
    seen: list[str] = dataclasses.field(compare=False)
    """The keys of the final runs that had a result when this was declared."""
    # Format 1 has none of these.
    looks: list[int] | None = None
    effects: list[list[list[str]]] = dataclasses.field(default_factory=list)
    """The arms on the two sides of each main effect and interaction."""
    ladder: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, jobs: Jobs, earlier: list["Design"]) -> Self:
        """Returns the design of the study file as it now reads."""
        plan, spec, study = jobs.plan, jobs.spec, jobs.plan.written
        sizes = dict(_sizes(study))
        foreseen = [one for one in earlier if _foresees(one.sizes.get(study.size or ""), sizes.get(study.size or ""))]
        is_new = foreseen and all(one.size != study.size for one in earlier)
        content = {
            "file": study.place,
            "size": study.size,
            "study": redacted(study.content),
            "sizes": sizes,
            "inputs": inputs_digest(study),
            "defaults": present_defaults() | dict(study.defaults),
            "arms": {name: _packed(arm) | {"id": jobs.arm_id(arm)} for name, arm in plan.arms.items()},
            "sources": {name: source for arm in plan.arms.values() for name, source in arm.code.items()},
            "pairs": plan.pairs,
            "metric": spec.metric,
            "direction": spec.direction_of(spec.metric),
            "margin": spec.margin,
            "seeds": spec.seeds,
            "is_tuned": spec.tune is not None,
            "keep_checkpoints": spec.keep_checkpoints,
            "seen": foreseen[0].seen if is_new else jobs.seen(),
            "looks": spec.looks,
            "effects": [(one.contrast.plus, one.contrast.minus) for one in plan.effects],
            "ladder": spec.rungs,
        }
        return cls(**json.loads(json.dumps(content, default=str)))  # As it reads when it comes back from the store.

    def arm_id(self, name: str) -> str:
        return self.arms[name]["id"]

    @property
    def contrasts(self) -> list[Contrast]:
        effects = [Contrast(tuple(plus), tuple(minus)) for plus, minus in self.effects]
        return [Contrast.between(*pair) for pair in self.pairs] + effects

    @property
    def stages(self) -> list[list[int]]:
        return stages_of(self.seeds, self.looks)

    def terms(self, contrast: Contrast) -> str:
        """Returns a digest of all that decides one test, so that another study can recognise the same test."""
        sides = sorted(sorted(map(self.arm_id, side)) for side in (contrast.plus, contrast.minus))
        return digest([sides, self.metric, self.direction, self.margin, self.stages])

    def declared_for(self, arm_id: str) -> dict[str, int]:
        """Returns the `terms` of each test of an arm that this design declared in time, with the size of its family."""
        seen = set(self.seen)
        unseen = {name for name in self.arms if seen.isdisjoint(f"{self.arm_id(name)}/{one}" for one in self.seeds)}
        tests = [one for one in self.contrasts if arm_id in map(self.arm_id, one.arms) and unseen & set(one.arms)]
        return dict.fromkeys(map(self.terms, tests), len(self.contrasts))

    def to_text(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1)

    @classmethod
    def from_content(cls, content: dict[str, Any], origin: str) -> Self:
        if content["format"] > FORMAT:
            raise UserError(f"the design in {origin} is from a later release of lit_tidegsa; upgrade it")
        return cls(**{key: value for key, value in content.items() if key != "format"})

    @property
    def is_whole(self) -> bool:
        """Whether the stored arms can be rebuilt. They cannot if a secret was masked in a setting in the runs' keys."""
        return all(arm["is_whole"] for arm in self.arms.values())

    def resolved_arms(self) -> dict[str, Arm]:
        return {
            name: Arm(
                name=name,
                config=stored_config(arm["config"]),
                costs=arm["costs"],
                matches=tuple(Solved(**one | {"match": Match.from_dict(one["match"])}) for one in arm["matches"]),
                own_keys=frozenset(arm["own_keys"]),
                code={module: self.sources[module] for module in arm["modules"]},
                source_flops=arm["source_flops"],
            )
            for name, arm in self.arms.items()
        }

    def store(self, store: Store, experiment_id: str, number: int) -> None:
        """Stores it as a run, with a copy that people can read among the run's artifacts."""
        text = self.to_text()
        packed = base64.b64encode(zlib.compress(text.encode())).decode()
        tags = {f"{DESIGN_TAG}{at // _PIECE:04}": packed[at : at + _PIECE] for at in range(0, len(packed), _PIECE)}
        tags |= {ROLE_TAG: ROLE} | ({"size": self.size} if self.size else {})
        name = f"design {number}" + (f" ({self.size})" if self.size else "")
        store.log_text(store.new_folder_run(experiment_id, name, tags), "design.json", text)


def stored_designs(runs: list[Run]) -> list[Design]:
    """The designs among an experiment's runs, oldest first."""
    designs = []
    for run in (run for run in runs if run.tags.get(ROLE_TAG) == ROLE):
        packed = "".join(piece for key, piece in sorted(run.tags.items()) if key.startswith(DESIGN_TAG))
        try:
            content = json.loads(zlib.decompress(base64.b64decode(packed)))
        except (ValueError, zlib.error):
            raise UserError(f"the design in the MLflow run {run.id} was edited and cannot be read; delete it") from None
        designs.append(Design.from_content(content, f"the MLflow run {run.id}"))
    return designs


def stages_of(seeds: Sequence[int], looks: Sequence[int] | None) -> list[list[int]]:
    """Returns the seeds that each look has. Without looks there is one, at the end."""
    return [sorted(seeds[:count]) for count in looks or [len(seeds)]]


def inputs_digest(study: Study) -> str:
    spec, arms = study.spec, list(study.spec.to_dict()["arms"].items())
    budget = [spec.tokens_per_param, spec.baseline] if spec.tokens_per_param else []
    return digest(json.dumps([shared_by_arms(study).values, arms, *budget], default=str))


def _sizes(study: Study) -> Iterator[tuple[str, dict[str, Any]]]:
    for size in study.spec.sizes:
        with contextlib.suppress(UserError):  # A mistake in another size is named when that size is used.
            spec = study.at(size).spec
            terms: list[Any] = [
                sorted(spec.seeds),
                spec.metric,
                spec.direction,
                spec.margin,
                spec.baseline or next(iter(spec.arms)),
            ]
            terms += [stages_of(spec.seeds, spec.looks)] if spec.looks else []
            terms += [] if spec.compare is None else [{"compare": list(map(list, spec.compared))}]
            grids = {name: arm.grid for name, arm in spec.arms.items() if arm and arm.grid}
            cells = [f"{name} {key} {one}" for name, grid in grids.items() for key in grid for one in grid[key]]
            yield size, {"terms": terms, "arms": redacted([*spec.arms, *cells])}


def _foresees(then: dict[str, Any] | None, now: dict[str, Any] | None) -> bool:
    """Whether an earlier design already declared a size: its terms are the same now, and no arm has been removed."""
    return bool(then and now and then["terms"] == now["terms"] and set(then["arms"]) <= set(now["arms"]))


def _packed(arm: Arm) -> dict[str, Any]:
    computed = arm.config.flat() | {"trainer.logger": None}
    return {
        "config": redacted(arm.config.to_dict()),
        "is_whole": redacted(computed) == computed,
        "costs": arm.costs,
        "matches": [dataclasses.asdict(one) for one in arm.matches],
        "own_keys": sorted(arm.own_keys),
        "modules": list(arm.code),
        "source_flops": arm.source_flops,
    }
