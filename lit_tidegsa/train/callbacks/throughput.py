"""The metrics of a run as its loggers get them, and the end of a run that diverges."""

import math
import time
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning import Callback, Trainer

from lit_tidegsa.nn.costs import count_costs
from lit_tidegsa.tracking.store import Ending
from lit_tidegsa.train.callbacks.admission import check_monitored
from lit_tidegsa.train.optim.optimiser import Optimiser
from lit_tidegsa.train.speed import peak_flops, peak_memory

if TYPE_CHECKING:
    from lit_tidegsa.train.module import LanguageModel

DIVERGED_EXIT_CODE = 3


class Halt(Exception):
    """Raised on every rank at the same point, to end a run before its last step."""

    def __init__(self, ending: Ending, cause: str, exit_code: int) -> None:
        super().__init__(cause)
        self.ending, self.exit_code = ending, exit_code


def _halt_unless_finite(key: str, loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise Halt(Ending.DIVERGED, f"{key} is {loss} at step {step}", DIVERGED_EXIT_CODE)


class Throughput(Callback):
    """Logs the metrics, each beside the tokens, FLOPs and seconds spent so far, and halts a run that diverges."""

    def __init__(self, model: "LanguageModel", step: int) -> None:
        self.model, self.step = model, step
        self.flops_per_token = count_costs(model.decoder, model.config.data.seq_len, 0)["flops_per_token"]
        self.latest: dict[str, float] = {}
        self.validated_at: int | None = None
        self._seconds = 0.0
        self._losses: list[torch.Tensor] = []
        """The loss of each step since the last row. They stay on the device until the next."""
        self._clock, self._clock_step = 0.0, step

    @property
    def state_key(self) -> str:
        """The name under which checkpoints hold the seconds."""
        return "Recorder"

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seconds = state_dict["seconds"]

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._clock = time.perf_counter()
        self.step = self._clock_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.validated_at == self.step:  # Scoring and saving are not training time.
            self._clock = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.step, settings = trainer.global_step, self.model.config.trainer
        self._losses.append(self.model.step_loss)
        if self.step % (settings.log_every_n_steps or 10) == 0:
            self.log_training(trainer)

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        self.log_training(trainer)

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        self.log_training(trainer)

    def log_training(self, trainer: Trainer) -> None:
        """Logs the metrics of the last step, unless they have been logged already."""
        if self.step == self._clock_step:
            return
        losses = torch.stack(self._losses).tolist()  # This also waits for the device.
        self._losses.clear()
        for step, loss in enumerate(losses, self._clock_step + 1):
            _halt_unless_finite("train/loss", loss, step)
        now, per_step = time.perf_counter(), self.model.config.tokens_per_step
        speed = (self.step - self._clock_step) * per_step / (now - self._clock)
        self._seconds += now - self._clock
        self._clock, self._clock_step = now, self.step
        metrics = {
            "train/loss": losses[-1],
            "train/loss_max": max(losses),
            "train/lr": cast(Optimiser, trainer.optimizers[0]).rate,
            "train/grad_norm": math.nan if self.model.grad_norm is None else self.model.grad_norm.item(),
            "train/tokens": self.step * per_step,
            "train/flops": self.step * per_step * self.flops_per_token,
            "train/seconds": self._seconds,
            "train/tokens_per_second": speed,
        }
        if peak := peak_flops(self.model.device):
            metrics["train/mfu"] = speed * self.flops_per_token / (peak * trainer.world_size)
        if (most := peak_memory(self.model.device)) is not None:
            metrics["train/peak_memory_gb"] = most / 1e9
        self._log(trainer, metrics)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        if not trainer.sanity_checking:
            self.validated_at = self.step
            self._log(trainer, self.model.scores)
            if trainer.state.fn == "fit":
                check_monitored(trainer.callbacks, trainer.callback_metrics)  # type: ignore[attr-defined]

    def on_test_end(self, trainer: Trainer, _: Any) -> None:
        self._log(trainer, self.model.scores)

    def _log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            if key.endswith("/loss"):
                _halt_unless_finite(key, value, self.step)
        self.latest |= metrics
        # For callbacks that monitor a metric.
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in metrics.items()})
        for logger in () if self.model.returns_scores else trainer.loggers:
            logger.log_metrics(metrics, self.step)
