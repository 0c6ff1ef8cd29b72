"""Refuses the user's callbacks that would not work in a run, judging by their classes and arguments."""

import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from lightning import Callback
from lightning.pytorch import callbacks as stock

from lit_tidegsa.config.run import TrainerConfig
from lit_tidegsa.formats.checkpoint import Checkpoint
from lit_tidegsa.train import scores
from lit_tidegsa.train.callbacks.objects import as_list
from lit_tidegsa.train.lightning_private import acts_at_epoch_end
from lit_tidegsa.util.errors import UserError, nearest

_NO_EPOCHS = "counts epochs, and a run has none"
_REFUSED = {
    stock.StochasticWeightAveraging: f"{_NO_EPOCHS}; use EMAWeightAveraging, or a subclass of WeightAveraging",
    stock.GradientAccumulationScheduler: f"{_NO_EPOCHS}; {TrainerConfig.fixed['accumulate_grad_batches'][1]}",
    stock.BaseFinetuning: f"{_NO_EPOCHS}; remove it",
    stock.ModelPruning: f"{_NO_EPOCHS}; remove it",
    stock.BatchSizeFinder: "would change the batch size; set data.batch_size and data.micro_batch_size",
    stock.LearningRateFinder: "would take steps that the run does not count; tune model.optim.lr in a study",
}
_ONLOOKERS = (
    *("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "OnExceptionCheckpoint"),
    *("RichModelSummary", "RichProgressBar", "ThroughputMonitor", "TQDMProgressBar"),
)
"""Lightning's callbacks that change no result."""
_TRAINING_METRICS = (
    *("loss", "loss_max", "lr", "grad_norm", "tokens", "flops"),
    *("seconds", "tokens_per_second", "mfu", "peak_memory_gb"),
)


def admit(callbacks: list[Callback], settings: TrainerConfig) -> None:
    """Refuses a callback that would never act, or would act otherwise than its arguments say."""
    may_log = any(not is_stock(type(one)) or isinstance(one, stock.LambdaCallback) for one in callbacks)
    for callback in callbacks:
        for problem in (*_epoch_problems(callback, settings), *_monitor_problems(callback, settings, may_log)):
            raise UserError(f"trainer.callbacks: {type(callback).__name__} {problem}")


def check_monitored(callbacks: list[Callback], logged: Collection[str]) -> None:
    """Refuses a monitor that a validation did not log. Some metrics exist only on certain data or hardware."""
    if any(not is_stock(one.on_validation_end) for one in callbacks):
        return  # That hook has yet to run, and may supply the metric.
    for one in callbacks:
        insists = isinstance(one, stock.ModelCheckpoint) or (isinstance(one, stock.EarlyStopping) and one.strict)
        if insists and (monitor := getattr(one, "monitor", None)) and monitor not in logged:
            raise UserError(f"trainer.callbacks: {type(one).__name__} {_unknown(monitor, logged)}")


def check_resumable(checkpoint: Checkpoint, settings: TrainerConfig, callbacks: list[Callback]) -> None:
    """Refuses a resume that lacks its run's callbacks or plugins. A checkpoint never chooses code to import."""
    if checkpoint.averaged and not any(isinstance(callback, stock.WeightAveraging) for callback in callbacks):
        raise UserError(
            f"{checkpoint.path}: its run averages the weights, and cannot resume without that callback. "
            "Pass the config that names it, or begin a new run from the average with --model.start.source"
        )
    for key in ("callbacks", "plugins"):
        entries = as_list(getattr(checkpoint.config.trainer, key))
        paths = [str(one.get("class_path") if isinstance(one, dict) else one) for one in entries]
        if getattr(settings, key) is None and (acting := [path for path in paths if not _only_looks_on(path)]):
            raise UserError(
                f"{checkpoint.path}: was trained with {', '.join(acting)}, and a checkpoint never chooses code "
                f"to import. Pass the config or flags that name trainer.{key}, or --trainer.{key}=[] to resume without"
            )


def _only_looks_on(path: str) -> bool:
    module, _, name = path.rpartition(".")
    return name in _ONLOOKERS and module.partition(".")[0] in ("", "lightning")


def is_stock(definition: object) -> bool:
    """Whether a class or function is Lightning's or ours, and not a user's."""
    return str(getattr(definition, "__module__", "")).startswith(("lightning.", "lit_tidegsa."))


def _epoch_problems(callback: Callback, settings: TrainerConfig) -> Iterator[str]:
    yield from (problem for kind, problem in _REFUSED.items() if isinstance(callback, kind))
    for hook in ("on_train_epoch_start", "on_train_epoch_end"):
        if not is_stock(getattr(callback, hook)):
            yield f"{_NO_EPOCHS}; in place of {hook}, use {hook.replace('_epoch', '')} or count trainer.global_step"
    for _, method in inspect.getmembers(type(callback), inspect.isfunction):
        if not is_stock(method) and _reads_epochs(inspect.unwrap(method).__code__):
            yield f"{_NO_EPOCHS}; in {method.__name__}, use trainer.global_step and trainer.max_steps"
    match callback:
        case stock.ModelCheckpoint() if (callback.every_n_epochs or 0) > 1:
            yield f"{_NO_EPOCHS}; in place of every_n_epochs, set every_n_train_steps"
        case stock.EarlyStopping() if acts_at_epoch_end(callback):
            yield f"{_NO_EPOCHS}; remove check_on_train_epoch_end"
        case stock.Timer() if acts_at_epoch_end(callback):
            yield f"{_NO_EPOCHS}; set its interval to step"
        case stock.WeightAveraging():
            if getattr(callback, "update_starting_at_epoch", None) is not None or callback.should_update(epoch_idx=0):
                yield f"{_NO_EPOCHS}; have it update by steps, as with update_starting_at_step"
            if not any(callback.should_update(step_idx=step) for step in range(settings.max_steps)):
                yield f"updates at none of the {settings.max_steps} steps, so it would score the untrained model"
            if settings.strategy == "fsdp":
                yield "cannot average a sharded model; set trainer.strategy to ddp"


def _reads_epochs(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return bool({"current_epoch", "max_epochs"} & set(code.co_names)) or any(map(_reads_epochs, inner))


def _monitor_problems(callback: Callback, settings: TrainerConfig, others_may_log: bool) -> Iterator[str]:
    if not isinstance(callback, stock.EarlyStopping | stock.ModelCheckpoint) or not (monitor := callback.monitor):
        return
    known = [f"val/{name}" for name in scores.NAMES]
    known += [f"train/{name}" for name in _TRAINING_METRICS]
    respelt = monitor.replace("_", "/", 1)
    if monitor not in known and (not others_may_log or respelt in known or respelt.startswith("test/")):
        yield _unknown(monitor, known)
    if settings.limit_val_batches == 0 and (isinstance(callback, stock.EarlyStopping) or monitor.startswith("val/")):
        yield "acts at each validation, and trainer.limit_val_batches turns those off"
    better = "max" if monitor == "val/accuracy" else "min"
    is_quality = monitor in known and any(word in monitor for word in ("loss", "ppl", "bpb", "accuracy"))
    if is_quality and callback.mode != better:
        yield f"would treat the worst {monitor} as the best; set its mode to {better}"


def _unknown(monitor: str, known: Collection[str]) -> str:
    likely = monitor.replace("test", "val", 1)
    return f"monitors {monitor}, which this run does not log while it trains. {nearest(likely, known)}"
