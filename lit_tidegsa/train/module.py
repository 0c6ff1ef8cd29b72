"""The LightningModule.

One Lightning batch is one optimiser step, and micro-batches are handled inside it. So every count of Lightning's is
in steps, no checkpoint falls inside an accumulation, and the batch need not divide by ranks or micro-batches.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

import lightning
import torch
from torch import Tensor, nn

from lit_tidegsa.config.layers import LayeredSettings
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.batches import IGNORE, Batch
from lit_tidegsa.formats.checkpoint import ENTRY, Checkpoint, describe, parsed, read_checkpoint
from lit_tidegsa.formats.model import fingerprint_of
from lit_tidegsa.formats.opening import StoredModel, open_stored, require_trust
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.loss import objective, score
from lit_tidegsa.nn.seeding import seeded
from lit_tidegsa.train import gradients, own_trainer, scores
from lit_tidegsa.train.accumulation import Accumulation
from lit_tidegsa.train.callbacks.admission import is_stock
from lit_tidegsa.train.lightning_private import rewind_to_step
from lit_tidegsa.train.optim.optimiser import Optimiser
from lit_tidegsa.train.resume import conflicts
from lit_tidegsa.train.row_gradients import RowGradients
from lit_tidegsa.train.speed import number_types, prepare_to_train
from lit_tidegsa.train.text_data import TextData
from lit_tidegsa.train.warm_start import checked_source, on_top_of_source
from lit_tidegsa.train.weights import fill
from lit_tidegsa.util.errors import SettingError, UserError
from lit_tidegsa.util.redaction import redacted
from lit_tidegsa.util.torch_private import hide_from_ddp, uncompiled


class LanguageModel(lightning.LightningModule):
    """A decoder with its optimiser and its metrics, for `lightning fit` or for a Trainer of your own.

    Args:
        seed: Decides the start values, and the random numbers of each step.
        settings: The keys under `model` in a run config, such as `arch` and `optim`. `arch` needs a `vocab_size`.
    """

    def __init__(self, *, seed: int = 0, **settings: Any) -> None:
        super().__init__()
        given = LayeredSettings().layered({"model": settings, "seed_everything": seed}, type(self).__name__)
        config = on_top_of_source(given).config()
        if config.model.arch.vocab_size is None:
            raise SettingError("model.arch.vocab_size", "is required; a TextData has it as `vocab_size`")
        config = config.resolved(config.model.arch.vocab_size)
        self._build(config, None, checked_source(config), by_command=False)
        self.save_hyperparameters(redacted(config.model.to_dict()) | {"seed": seed})

    @classmethod
    def for_command(
        cls, config: RunConfig, checkpoint: Checkpoint | None = None, source: StoredModel | None = None
    ) -> Self:
        """The model of a resolved config. The command that calls this makes the checks and the Trainer itself."""
        model = cls.__new__(cls)
        lightning.LightningModule.__init__(model)
        model._build(config, checkpoint, source, by_command=True)
        return model

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = None, trust_code: bool = False, **settings: Any
    ) -> Self:
        """Opens a checkpoint of any release, and unpickles nothing. `settings` replace the checkpoint's, key by key.

        A model whose parts, optimiser or schedule are import paths needs `trust_code`, because an import runs code.
        """
        checkpoint = read_checkpoint(Path(checkpoint_path))
        if not trust_code:
            require_trust(str(checkpoint.path), checkpoint.config.model.imported_parts)
        open_stored(checkpoint.path, trust_code)
        config = checkpoint.config.updated(RunConfig.flatten({"model": settings}))
        conflicts.check_settings(checkpoint, config, training=False)
        model = cls(seed=config.seed_everything, **config.model.to_dict() | {"start": {}})
        model.config = config
        model.decoder.load_state_dict(checkpoint.weights)
        model._take_history(checkpoint)
        return model if map_location is None else model.to(map_location)

    def _build(
        self, config: RunConfig, checkpoint: Checkpoint | None, source: StoredModel | None, by_command: bool
    ) -> None:
        self.config, self._by_command = config, by_command
        self.decoder = decoder = Decoder(config.model.arch, config.model.backend)
        self.run_id = uuid.uuid4().hex
        self.origin: Checkpoint | None = None
        """What is known of the training that the weights have had, without the weights."""
        self.step_loss = torch.zeros(())
        """The loss on the last step's whole batch."""
        self.grad_norm: Tensor | None = None
        self.scores: dict[str, float] = {}
        """The metrics of the last validation or test, the same on every rank."""
        self._sums = torch.zeros(3, scores.DECILES + 1, dtype=torch.float64)
        self._accumulating = False
        self._unfinished: tuple[Accumulation, Tensor | None] | None = None
        tables, probing = decoder.row_tables(), config.model.probe_gradients
        self.row_gradients = RowGradients(len(tables), len(decoder.head_weight)) if probing else None

        prepare_to_train(decoder, config.model)
        if tables:
            hide_from_ddp(self, [f"decoder.{name}.weight" for name in tables])
        self.take(fill(decoder, config, checkpoint, source))
        if checkpoint is not None:
            self._take_history(checkpoint)

    def take(self, pieces: Iterable[nn.Module]) -> None:
        """Fills the weights. A sharded model does so later, one piece at a time."""
        list(pieces)

    def _take_history(self, checkpoint: Checkpoint) -> None:
        self.origin = dataclasses.replace(checkpoint, weights={}, token_counts=checkpoint.token_counts.clone())
        if checkpoint.row_gradients and self.row_gradients:
            self.row_gradients.load_state_dict(checkpoint.row_gradients)

    def setup(self, stage: str) -> None:
        if not self._by_command:
            own_trainer.join(self, self.trainer, training=stage == "fit")

    def attach(self, config: RunConfig, data: TextData, training: bool) -> None:
        """Takes the whole config and the data of the stage that is about to run."""
        self.config, self.corpus, self._data_seed = config, data.corpus, data.seed
        counts = self.origin.token_counts if self.origin and not training else torch.tensor(self.corpus.counts)
        # As a buffer, these whole numbers would be averaged, and rounded down, by a callback that averages weights.
        self.groups = scores.frequency_groups(counts)

    def forward(self, input_ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Token ids [B, T] to logits [B, T, vocab]."""
        return self.decoder(input_ids, cache)

    def summed(self, value: Tensor) -> Tensor:
        """The sum over ranks."""
        return self.trainer.strategy.reduce(value.clone(), reduce_op="sum")

    def training_step(self, batch: Batch) -> Tensor:
        """The gradient is that of the loss summed over the global batch, divided by its number of targets."""
        self.zero_grad()
        targets = self.summed((batch.targets != IGNORE).sum()).clamp(min=1)
        self._loss_share = torch.zeros((), device=self.device, dtype=torch.float64)
        *earlier, last = self.micro_batches(batch)
        if earlier:
            ids = batch.inputs if self.trainer.world_size > 1 else None
            self._unfinished = Accumulation(self.decoder, self._shared_cast()), ids
        self._accumulating = True
        for micro in earlier:
            # DDP arms its all-reduce when this method returns, so these passes only add to the local gradients.
            share = self._objective(micro, targets)
            with torch.autocast(self.device.type, enabled=False):
                self.trainer.strategy.backward(share, None)
        self._accumulating = False
        if self._unfinished is not None:
            self._unfinished[0].before_last_pass()
        share = self._objective(last, targets)
        self.step_loss = self.summed(self._loss_share)
        # Loggers get their rows from `Throughput`, at the optimiser's step and in full precision.
        self.log("train/loss", self.step_loss, prog_bar=not self._by_command, logger=False, batch_size=1)
        return share

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)
        if self._accumulating:
            return
        if self._unfinished is not None:
            (accumulation, ids), self._unfinished = self._unfinished, None
            accumulation.finish(ids)
        if self.trainer.world_size > 1:
            self.average_the_rest()
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        ours = all(is_stock(type(callback)) for callback in callbacks)
        if not (ours and self.config.model.optim.adamw_has_tables):
            for table in self.decoder.sparse_tables():  # A user's callback or optimiser expects dense gradients.
                table.grad = None if table.grad is None else table.grad.to_dense()

    def average_the_rest(self) -> None:
        """Averages over the ranks those gradients that the strategy leaves alone."""
        gradients.average_touched_rows(self.decoder.sparse_tables())

    def _shared_cast(self) -> torch.dtype | None:
        """Returns the type of the weights' copies, or None where DDP must see every pass to know what was used."""
        searching = getattr(self.trainer.strategy.model, "find_unused_parameters", False)
        return None if searching else number_types(str(self.trainer.precision))[1]

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, where it would discard the earlier micro-batches."""

    def _objective(self, batch: Batch, targets: Tensor) -> Tensor:
        total, nats = objective(self.decoder, *batch, self.config.model.optim.z_loss)
        self._loss_share += nats / targets
        return total * self.trainer.world_size / targets  # DDP takes the mean over ranks.

    def micro_batches(self, batch: Batch) -> list[Batch]:
        size = self.config.data.micro_batch_size or len(batch.inputs)
        return list(map(Batch, batch.inputs.split(size), batch.targets.split(size)))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        with seeded(self.config.seed_everything, self.device):
            return Optimiser.of(self.decoder, self.config.model.optim, number_types(str(self.trainer.precision))[1])

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.row_gradients is not None:
            tables = [one for table in self.decoder.row_tables().values() for one in table.parameters()]
            self.row_gradients.add([t.grad for t in tables if t.grad is not None], self.decoder.embedding.weight.grad)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        self.grad_norm = gradients.clip(self.parameters(), gradient_clip_val, gradient_clip_algorithm == "value")

    @property
    def returns_scores(self) -> bool:
        """Whether the scores are for a caller of `validate` or `test`, who gets only what Lightning logs itself."""
        return not self._by_command and self.trainer.state.fn != "fit"

    def on_validation_epoch_start(self) -> None:
        self._sums = torch.zeros_like(self._sums, device=self.device)
        self.groups = self.groups.to(self.device)

    def validation_step(self, batch: Batch) -> None:
        for micro in self.micro_batches(batch):
            # A user's part may compile a kernel of its own, which scoring must not turn off without cause.
            with uncompiled() if self.config.model.compile else contextlib.nullcontext():
                scored = score(self.decoder, *micro)
            amounts = torch.stack([part.double() for part in (*scored, micro.targets != IGNORE)])
            self._sums.index_add_(1, self.groups[micro.targets.flatten().clamp(min=0)], amounts.flatten(1))

    def on_validation_epoch_end(self) -> None:
        split = "test" if self.trainer.testing else "val"
        nats, hits, tokens = self.summed(self._sums).tolist()
        found = scores.summarise(nats, hits, tokens, self.corpus.tokens[split], self.corpus.text_bytes[split])
        self.scores = {f"{split}/{name}": value for name, value in found.items()}
        logger = None if self.returns_scores else False
        self.log_dict(self.scores, logger=logger, sync_dist=True, reduce_fx="max")  # All ranks have the same values.

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def on_train_start(self) -> None:
        if self._unfinished is not None:  # An interrupted step has left its copies of the weights.
            self._unfinished[0].finish(None)
            self._unfinished = None
        if self.origin is not None and self.origin.step > self.global_step == 0:  # A new schedule makes a warm start.
            start = {"source": str(self.origin.path), "fingerprint": fingerprint_of(self.decoder.state_dict())}
            self.config = self.config.updated({f"model.start.{key}": value for key, value in start.items()})

    def on_train_end(self) -> None:
        content = {"global_step": self.global_step, "state_dict": {}, ENTRY: self._entry()}
        self.origin = parsed(content, Path(type(self).__name__))

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        content[ENTRY] = self._entry()
        rewind_to_step(content, self.global_step)

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        """Refuses a resume whose settings or data would not continue the checkpoint's run."""
        if not self._by_command:
            checkpoint = parsed(content, Path(str(self.trainer.ckpt_path)))
            training = self.trainer.state.fn == "fit"
            self.config = self.config.updated(
                RunConfig.flatten({"model.start": checkpoint.config.model.start.to_dict()})
            )
            conflicts.check_settings(checkpoint, self.config, training, self._data_seed)
            conflicts.check_data(checkpoint, self.config, self.corpus, training)
            self._take_history(checkpoint)
            self.groups = scores.frequency_groups(checkpoint.token_counts)

    def _entry(self) -> dict[str, Any]:
        if not hasattr(self, "corpus"):
            raise UserError("a LanguageModel can be saved once it has been fitted, validated or tested")
        entry = describe(self.config, self.corpus, self.run_id, self._data_seed)
        return entry | ({"row_gradients": self.row_gradients.state_dict()} if self.row_gradients else {})
