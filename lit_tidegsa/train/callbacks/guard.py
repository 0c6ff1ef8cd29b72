"""Stops a user's callbacks and plugins from changing the model, since the run reports the costs of its config."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.config import BYTE_IDS
from lit_tidegsa.nn.costs import count_costs
from lit_tidegsa.nn.layers import Table
from lit_tidegsa.train.gradients import local
from lit_tidegsa.train.module import LanguageModel
from lit_tidegsa.util.errors import UserError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Guard(Callback):
    """Runs after the user's callbacks. It refuses a changed model, and weights that are scored but not saved."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._layout, self._costs = self._present_layout(), self._present_costs()
        self._last_seen: tuple[int, list[int]] | None = None

    def check_layout(self, *_: Any, **__: Any) -> None:
        layout = self._present_layout()
        if layout != self._layout:
            name = next(name for name in self._layout | layout if layout.get(name) != self._layout.get(name))
            raise _changed(f"replaced, added, removed or froze {name.removeprefix('decoder.')}")

    def check_model(self, *_: Any, **__: Any) -> None:
        """Also counts the costs again, which is too slow for every step."""
        self.check_layout()
        if (costs := self._present_costs()) != self._costs:
            raise _changed(f"changed the model's {next(name for name in costs if costs[name] != self._costs[name])}")

    setup = on_train_start = on_train_end = check_model
    on_before_optimizer_step = check_layout

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.check_layout()
        updated = {id(one) for each in trainer.optimizers for group in each.param_groups for one in group["params"]}
        if updated != {id(one) for one in self.model.parameters() if one.requires_grad}:
            raise _changed("changed which parameters the optimiser updates")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and not trainer.sanity_checking:
            self.check_model()
            self._check_weights(trainer.global_step, self.model.state_dict())

    on_test_batch_start = on_validation_batch_start

    def on_save_checkpoint(self, trainer: Trainer, _: Any, content: dict[str, Any]) -> None:
        self.check_model()
        sharded = self.model.config.trainer.strategy == "fsdp"  # Only rank 0 then has the checkpoint's weights.
        self._check_weights(trainer.global_step, self.model.state_dict() if sharded else content["state_dict"])

    def _present_layout(self) -> dict[str, object]:
        layout: dict[str, object] = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            code = None if isinstance(module, Table) else type(module).forward  # Sharding gives a table another.
            layout[name] = module, code, name and vars(module).get("forward")  # DDP patches that of the root.
        return layout | {name: (one.shape, one.requires_grad) for name, one in self.model.named_parameters()}

    def _present_costs(self) -> dict[str, int | float]:
        return count_costs(self.model.decoder, self.model.config.data.seq_len, self.model.config.tokens)

    def _check_weights(self, step: int, weights: Mapping[str, Tensor]) -> None:
        """Whatever is scored or saved at one step must be the same weights. Their bits are summed as integers."""
        parts = (local(weights[name]).to(one.dtype) for name, one in self.model.named_parameters())
        seen = step, [int(part.view(_INTEGERS[part.element_size()]).sum()) for part in parts]
        if self._last_seen and self._last_seen[0] == step and self._last_seen != seen:
            raise UserError(
                f"trainer.callbacks: a callback changed the weights between scoring and saving at step {step}, so the "
                "scores would not be the checkpoint's. Change weights in on_train_batch_end, or average them with a "
                "subclass of Lightning's WeightAveraging"
            )
        self._last_seen = seen


class _Weightless(LanguageModel):
    def take(self, pieces: Iterable[nn.Module]) -> None:
        """On the meta device there is nothing to fill."""


def rehearse_setup(callbacks: list[Callback], config: RunConfig) -> None:
    """Runs the callbacks' `setup` on a model that takes no memory, to refuse a change to it before any run starts."""
    config = config.resolved(config.model.arch.vocab_size or BYTE_IDS).updated({"model.compile": False})
    with torch.device("meta"):
        model = _Weightless.for_command(config)
    guard = Guard(model)
    # A hook may need the real weights, data or ranks. The run itself then judges it.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        model.trainer = Trainer(accelerator="cpu", devices=1, max_steps=config.trainer.max_steps, barebones=True)
        for callback in callbacks:
            callback.setup(model.trainer, model, stage="fit")
    guard.check_model()


def _changed(what: str) -> UserError:
    return UserError(
        f"trainer.callbacks: a callback or plugin {what}, so the run's costs and checkpoint would describe another "
        "model. Make the change in model.arch, or in a part of your own"
    )
