"""LightningCLI: it builds the Trainer and the objects that a config names."""

import json
import logging
import warnings
from typing import Any

import torch
from jsonargparse import ArgumentError
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_tidegsa.errors import UserError
from lit_tidegsa.train.callbacks import AtomicCheckpointIO
from lit_tidegsa.train.config import OBJECT_KEYS, RunConfig, TrainerConfig
from lit_tidegsa.train.module import TextData

for _name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class Cli(LightningCLI):
    """Handed settings that are already checked, because jsonargparse lets some mistakes through."""

    def __init__(self, command: str, config: RunConfig, flags: list[str]) -> None:
        self._arguments = [f"--config={json.dumps({'trainer': config.trainer.to_dict()})}", *flags]
        super().__init__(
            seed_everything_default=config.seed_everything,
            trainer_defaults={key: value for key, value in TrainerConfig().to_dict().items() if key != "callbacks"},
            parser_kwargs={"prog": f"lightning {command}", "description": None, "usage": "%(prog)s [options]"},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=self.seed_everything_default)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(
            Trainer, "trainer", skip=set(TrainerConfig.fixed), instantiate=False, fail_untyped=False
        )
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        parser.exit_on_error = False
        try:
            self.config = parser.parse_args(self._arguments)
        except ArgumentError as error:
            raise UserError(f"trainer: {error}") from None

    def instantiate_classes(self) -> None:
        """The model and data need the token cache, so they are built outside, before `make_trainer`."""
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
            raise UserError(f"trainer: {error}") from None

    def objects(self) -> dict[str, Any]:
        """The settings that name classes, with the flags applied, by dotted key."""
        parsed = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))["trainer"]
        return {f"trainer.{key}": parsed[key] for key in OBJECT_KEYS}

    def make_trainer(
        self, settings: TrainerConfig, record: Logger, callbacks: list[Callback], data: TextData
    ) -> Trainer:
        given = self.config_init.trainer
        others = [logger for logger in _as_list(given.logger) if isinstance(logger, Logger)]
        callbacks = [*callbacks, *_as_list(given.callbacks)]
        if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
            raise UserError(f"trainer.callbacks: {TrainerConfig.fixed['accumulate_grad_batches'][1]}")
        on_gpu = torch.cuda.is_available()
        sharded = {}
        if settings.strategy == "fsdp":
            from lit_tidegsa.train.sharding import Sharded

            sharded = {"strategy": Sharded(), "inference_mode": False}  # FSDP cannot gather into inference tensors.
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)|The `srun` command is available")
        try:
            trainer = self.instantiate_trainer(
                **sharded,
                # Left to itself, Lightning would choose Apple's MPS, which has no fp64.
                accelerator="cpu" if settings.accelerator == "auto" and not on_gpu else settings.accelerator,
                logger=False if given.logger is False else [record, *others],
                callbacks=callbacks,
                plugins=[AtomicCheckpointIO(), *_as_list(given.plugins)],
                default_root_dir=settings.default_root_dir or record.save_dir,
                val_check_interval=settings.validation_steps,
                limit_val_batches=data.batches_to_score("val", settings.limit_val_batches),
                limit_test_batches=data.batches_to_score("test", settings.limit_test_batches),
                check_val_every_n_epoch=None,
                use_distributed_sampler=False,
                enable_checkpointing=any(type(one).__name__.endswith("Checkpoint") for one in callbacks),
                enable_progress_bar=any(type(one).__name__.endswith("ProgressBar") for one in callbacks),
            )
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"trainer: {error}") from None
        strategy = trainer.strategy
        ddp = type(strategy) is DDPStrategy and not getattr(strategy.launcher, "is_interactive_compatible", False)
        if not (ddp or sharded or isinstance(strategy, SingleDeviceStrategy)):
            raise UserError(f"trainer.strategy: {type(strategy).__name__} is not supported; use auto, ddp or fsdp")
        # Lightning's SIGTERM handler calls a collective, which hangs the other ranks. `Keeper` stops them together.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        return trainer


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
