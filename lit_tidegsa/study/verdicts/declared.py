"""Which comparisons were declared before their results could be seen. The error rates hold for those alone."""

import json
from collections.abc import Callable, Sequence

from lit_tidegsa.study.contrasts import Contrast
from lit_tidegsa.study.jobs import Jobs
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.stored.design import Design, stages_of
from lit_tidegsa.tracking.tags import DECLARED_TAG, REUSED_TAG

_Form = frozenset[frozenset[str]]
"""The arm ids on the two sides of a contrast. Swapping the sides gives the same test."""


class Declarations:
    """Compares the study as it now reads with the stored versions of its design.

    An arm is recognised by its runs' settings and data, so renaming it changes nothing, and editing it makes a new arm.
    """

    def __init__(self, jobs: Jobs, history: list[Design]) -> None:
        self.jobs, self.plan, self.history = jobs, jobs.plan, history
        self._ids = {name: jobs.arm_id(arm) for name, arm in self.plan.arms.items()}
        self._all_ids = {name: jobs.arm_ids(arm) for name, arm in self.plan.arms.items()}
        self._id_now = {one: self._ids[name] for name, ids in self._all_ids.items() for one in ids}
        self._id_now |= {one: one for one in self._ids.values()}
        self._marks = {name: jobs.marks(arm) for name, arm in self.plan.arms.items()}
        self._finished = jobs.finished_keys()
        self._stored = [{self._stored_form(design, one): one for one in design.contrasts} for design in history]
        self._seen = [set(design.seen) for design in history]

    def family(self, pairs: Sequence[tuple[str, str]]) -> list[Contrast]:
        """Returns the contrasts that share one correction: these pairs, and the effects that were declared in time."""
        effects = [one.contrast for one in self.plan.effects if self._declaration(one.contrast) is not None]
        return [*(Contrast.between(*pair) for pair in pairs), *effects]

    def design_of(self, contrast: Contrast) -> Design | None:
        """Returns the version of the design that declared a contrast in time, if one did."""
        return None if (place := self._declaration(contrast)) is None else self.history[place]

    def objection(
        self, contrast: Contrast, metric: str, direction: Direction | None, margin: float | None
    ) -> str | None:
        """Returns why a contrast is exploratory, or None if it was declared in time and on these same terms."""
        if (design := self.design_of(contrast)) is None:
            arms = "both arms" if len(contrast.arms) == 2 else "all its arms"
            return f"it was chosen after {arms} had results" + (", which it reuses" if self._reused(contrast) else "")
        spec = self.jobs.spec
        # An arm with another tokenizer moves a study to bits per byte. On the same tokens that is the same test.
        was_moved = metric == spec.metric != self.plan.written.spec.metric == design.metric
        same_tokens = len({self.jobs.fingerprint(self.plan.arms[name]) for name in contrast.arms}) == 1
        if metric != design.metric and not (was_moved and same_tokens):
            return f"the metric was declared as {design.metric}"
        if direction != design.direction and design.direction:
            return f"the study was declared to {design.direction} {metric}"
        if margin != design.margin:
            return f"the margin was {'added' if design.margin is None else 'changed'} after the results"
        if set(spec.seeds) != set(design.seeds):
            return f"the seeds were {design.seeds} when the first results came"
        if (stages := stages_of(spec.seeds, spec.looks)) != design.stages:
            if list(map(len, stages)) == list(map(len, design.stages)):
                return f"the seeds were in the order {design.seeds} when the first results came"
            return f"the looks were {'changed' if design.looks else 'added'} after the first results"
        if gone := [name for name in design.arms if self._is_gone(design, name)]:
            return f"{', '.join(gone)} {'were' if gone[1:] else 'was'} dropped after the results"
        return None

    def dropped(self, shown: Sequence[Contrast]) -> int:
        """Counts the contrasts that stay in the correction although they are no longer shown.

        These are the ones that had results, and the ones that were declared along with one that is shown. A contrast
        with no arm left in the study belongs to another question, such as the same arms on other data.
        """
        present, seeds = {self._form(one): one for one in shown}, set(self.jobs.spec.seeds)
        # An effect that was not declared in time is still shown, in a family of its own.
        in_sight = present.keys() | {self._form(one.contrast) for one in self.plan.effects}
        declaring = {self._declaration(one) for one in shown}
        found = set()
        for place, design in enumerate(self.history):
            if design.size != self.plan.study.size and place not in declaring:
                continue
            other_seeds = frozenset(design.seeds if seeds.isdisjoint(design.seeds) else ())
            for form, contrast in self._stored[place].items():
                ids = set(map(design.arm_id, contrast.arms))
                made = all(self._finished.get(one, {}).keys() & set(design.seeds) for one in ids)
                withdrawn = place in declaring and (
                    ids <= self._id_now.keys() or any(self._is_gone(design, name) for name in contrast.arms)
                )
                is_ours = len(form) == 2 and ids & self._id_now.keys()
                if (made or withdrawn) and is_ours and (other_seeds or form not in in_sight):
                    found.add((form, other_seeds))
        retuned = (max(map(self._retunings, one.arms)) for form, one in present.items() if len(form) == 2)
        return len(found) + sum(retuned)

    def _retunings(self, name: str) -> int:
        """How many times the arm has had results on these seeds with other tuned settings."""
        now = {job.key for job in self.jobs.final(self.plan.arms[name])}
        by_seed = self._finished.get(self._ids[name], {})
        return max(len(by_seed.get(seed, set()) - now) for seed in self.jobs.spec.seeds) if now else 0

    def _is_gone(self, design: Design, name: str) -> bool:
        """Whether an arm of an earlier design was dropped from the study. A renamed or edited arm was not."""
        return name not in self.plan.arms and design.arm_id(name) not in self._id_now

    def _declaration(self, contrast: Contrast) -> int | None:
        """Returns the index of the last design that had this contrast while one of its arms had no result yet.

        Reused runs have their results from the start. For them it returns the first design that had the contrast,
        provided that `_is_untainted` holds.
        """
        having = [place for place, stored in enumerate(self._stored) if self._form(contrast) in stored]
        places = [one for one in having if any(self._marks[name].isdisjoint(self._seen[one]) for name in contrast.arms)]
        if not places and having and self._is_untainted(contrast, having[0]):
            places = having[:1]
        own = [place for place in places if self.history[place].size == self.plan.study.size]
        return max(own or places, default=None)

    def _is_untainted(self, contrast: Contrast, place: int) -> bool:
        """Whether reused runs gave a design no way to choose its terms by the outcome.

        That holds if they shared too few seeds for a test, or if the study that they come from had declared the same
        test in time, with no heavier correction.
        """
        if not (reused := self._reused(contrast)):
            return False
        design, seen = self.history[place], self._seen[place]
        known = [
            seed
            for seed in design.seeds
            if all(any(f"{one}/{seed}" in seen for one in self._all_ids[name]) for name in contrast.arms)
        ]
        terms = design.terms(self._stored[place][self._form(contrast)])
        families = [json.loads(tags.get(DECLARED_TAG, "{}")).get(terms) for tags in reused]
        return len(known) < 2 or any(size <= len(design.contrasts) for size in filter(None, families))

    def _reused(self, contrast: Contrast) -> list[dict[str, str]]:
        """Returns the tags of the contrast's final runs that are copies of runs from outside the study."""
        runs = [self.jobs.run(job) for name in contrast.arms for job in self.jobs.final(self.plan.arms[name])]
        return [run.tags for run in runs if run and REUSED_TAG in run.tags]

    def _form(self, contrast: Contrast) -> _Form:
        return _sides(contrast, self._ids.__getitem__)

    def _stored_form(self, design: Design, contrast: Contrast) -> _Form:
        return _sides(contrast, lambda name: self._id_now.get(design.arm_id(name), design.arm_id(name)))


def _sides(contrast: Contrast, id_of: Callable[[str], str]) -> _Form:
    return frozenset(frozenset(map(id_of, side)) for side in (contrast.plus, contrast.minus))
