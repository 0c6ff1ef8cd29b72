"""Taking measurements one after another, and how each one ended: done, not applicable or failed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from lit_tidegsa.evaluate.finding import Finding, NotApplicable
from lit_tidegsa.evaluate.publish import Publisher
from lit_tidegsa.evaluate.rendering import show
from lit_tidegsa.util.console import log, printable, stdout
from lit_tidegsa.util.errors import UserError


@dataclass(frozen=True)
class Step:
    """One measurement that is yet to be taken."""

    name: str
    """The text, task, suite or probe."""
    measure: Callable[[], Finding]
    is_text: bool = False
    """Whether `name` is that of a text. A file may have the name of a task."""


@dataclass(frozen=True)
class Done:
    step: Step
    finding: Finding
    filed_as: str
    """The finding's name in MLflow and in the output folder."""
    save_error: UserError | OSError | None = None
    """The error that kept the finding from being fully saved, if there was one."""


@dataclass(frozen=True)
class Inapplicable:
    step: Step
    reason: str


@dataclass(frozen=True)
class Failed:
    step: Step
    error: UserError


StepResult = Done | Inapplicable | Failed
OnResult = Callable[[StepResult], None]


def take_steps(steps: Iterable[Step], publisher: Publisher, on_result: OnResult | None = None) -> list[StepResult]:
    """Take each measurement and save it at once, so that a later failure loses none. A failure stops no other step."""
    results = []
    for step in steps:
        results.append(_take(step, publisher))
        if on_result:
            on_result(results[-1])
    saved = [one.filed_as for one in results if isinstance(one, Done) and not one.save_error]
    if saved and publisher.logged:
        log.info(f"Logged to MLflow run {publisher.run_id} in {publisher.store.address}: {', '.join(saved)}")
    if saved and publisher.out:
        log.info(f"Tables and figures are in {publisher.out.absolute()}")
    return results


def show_finding(result: StepResult) -> None:
    """Print the table of a measurement that is done, under the name that it was filed by."""
    if isinstance(result, Done):
        show(stdout(), replace(result.finding, key=result.filed_as))


def _take(step: Step, publisher: Publisher) -> StepResult:
    try:
        finding = step.measure()
    except NotApplicable as error:
        return Inapplicable(step, str(error))
    except UserError as error:
        # A traceback would keep the failed step's tensors in memory while the other steps run.
        error.__context__ = error.__cause__ = None
        return Failed(step, error.with_traceback(None))
    try:
        return Done(step, finding, publisher.publish(finding))
    except (UserError, OSError) as error:
        log.error(f"{printable(finding.key)} was measured, but not fully saved: {error}")
        return Done(step, finding, finding.key, error)
