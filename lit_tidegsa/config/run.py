"""A run's whole config.

`TrainerConfig` repeats the keys of Lightning's Trainer, because a study reads, checks and hashes them without importing
Lightning, and because a run has other defaults and bounds.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.parts.kinds import Named
from lit_tidegsa.nn.recipes import DEFAULT_RECIPE, Recipe
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.schema import Section, bounded

PLACEMENT_KEYS = frozenset(
    {
        "data.micro_batch_size",
        "mlflow.experiment",
        "mlflow.run_name",
        "model.checkpoint_activations",
        "model.compile",
        "model.start.source",
        "trainer.accelerator",
        "trainer.default_root_dir",
        "trainer.devices",
        "trainer.enable_checkpointing",
        "trainer.enable_model_summary",
        "trainer.enable_progress_bar",
        "trainer.logger",
        "trainer.num_nodes",
        "trainer.profiler",
        "trainer.strategy",
    }
)
"""Keys that say where a run happens or what it shows, and not what it computes."""

OBJECT_KEYS = ("callbacks", "logger", "plugins", "profiler", "strategy")
"""Trainer keys that may name a class to import. LightningCLI checks and builds these."""
OBJECT_SETTINGS = tuple(f"trainer.{key}" for key in OBJECT_KEYS)

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_STRATEGIES = ("auto", "ddp", "fsdp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
_BY_STEPS = "a run is measured in optimiser steps; set trainer.max_steps"


@dataclass(frozen=True)
class StartConfig(Section):
    """A trained model to start from. Its architecture and tokenizer become the defaults."""

    source: str | None = None
    """A checkpoint, an MLflow run id, an export, a Hugging Face Llama or Qwen3, or an FLA GSA2 folder."""
    fingerprint: str | None = None
    """A digest of the source's weights. It is filled in for you, and checked if you give it."""
    bank_gain: float = bounded(0.0, least=0)
    """The initial gain of added TIDE banks. At 0 the model starts out equal to the source; a new model has 1."""


@dataclass(frozen=True)
class ModelConfig(Section):
    """The model and its optimiser."""

    recipe: Recipe = DEFAULT_RECIPE
    """Fills the null keys of arch and optim. modern is a strong baseline with Muon; classic is the papers' recipe."""
    backend: Literal["auto", "reference", "torch", "triton", "fla"] = "auto"
    """The kernels for the recurrent mixers and TIDE. On a GPU, auto tries fla, triton and torch in turn."""
    checkpoint_activations: bool = False
    """Keep only each layer's input for the backward pass, at the cost of a second forward pass."""
    compile: bool = False
    """Pass each layer through torch.compile for training, as the shipped GPU configs do."""
    tf32: bool = True
    """On a GPU, let a command's fp32 matrix products use tensor cores, which round their operands to 11 bits."""
    probe_gradients: bool = False
    """Sum the gradient energy of each table row over the run, for the gradients probe."""
    arch: ArchConfig = field(default_factory=ArchConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    start: StartConfig = field(default_factory=StartConfig)

    @property
    def imported_parts(self) -> list[Named]:
        """The modules, the optimiser and the schedule that are named by import path."""
        return [part for part in (*self.arch.parts, *self.optim.parts) if part.imported]

    def with_recipe(self) -> Self:
        """Returns a copy with the recipe's value in place of each null that the recipe decides."""
        arch, optim = self.arch.with_recipe(self.recipe), self.optim.with_recipe(self.recipe, self.arch.d_model)
        return dataclasses.replace(self, arch=arch, optim=optim)

    def departures(self) -> dict[str, Any]:
        """The keys in which a resolved config differs from its recipe, with their values."""
        blank = ModelConfig(self.recipe, arch=ArchConfig(d_model=self.arch.d_model, n_heads=1, positions="none"))
        nulls, recipe, own = blank.flat(), blank.with_recipe().flat(), self.flat()
        return {key: own[key] for key, value in recipe.items() if value != nulls[key] and own[key] != value}


@dataclass(frozen=True)
class TrainerConfig(Section):
    """Arguments of Lightning's Trainer, with our defaults. One Lightning batch is one optimiser step."""

    max_steps: int = bounded(500, least=1)
    """Optimiser steps in the run."""
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    """With auto, a GPU if there is one."""
    devices: int | str | tuple[int, ...] = "auto"
    """A count, a list of GPU numbers, or auto for every GPU. More than one means DDP, on the CPU too."""
    num_nodes: int = bounded(1, least=1)
    """Machines in the run. Under torchrun or srun, the launcher's number is the default."""
    strategy: Any = "auto"
    """auto, ddp, or fsdp to shard the model."""
    precision: int | str | None = "32-true"
    """32-true, bf16-mixed, 16-mixed (GPU only), bf16-true or 64-true."""
    gradient_clip_val: float | None = bounded(1.0, least=0)
    """The threshold of gradient clipping. 0 or null turns clipping off."""
    gradient_clip_algorithm: Literal["norm", "value"] | None = "norm"
    """Clip the whole gradient's norm, or each of its values."""
    val_check_interval: int | float | None = bounded(0.25, above=0)
    """Optimiser steps between validations and checkpoints, or a share of the run such as 0.5."""
    limit_val_batches: int | float | None = bounded(None, least=0)
    """Score only this many batches of the validation split, or this share of it."""
    limit_test_batches: int | float | None = bounded(None, least=0)
    """Score only this many batches of the test split, or this share of it."""
    num_sanity_val_steps: int | None = bounded(0, least=-1)
    """Validation batches to try before training; -1 for all."""
    log_every_n_steps: int | None = bounded(10, least=1)
    """Optimiser steps between rows of training metrics."""
    min_steps: int | None = None
    """No callback ends the run before this step."""
    max_time: str | dict[str, int] | None = None
    """End the run early after this long, as DD:HH:MM:SS."""
    fast_dev_run: bool | int = False
    """Take one step, or this many, and record nothing."""
    deterministic: bool | Literal["warn"] | None = None
    """With true, PyTorch refuses operations that are not deterministic; with warn, it names them."""
    benchmark: bool | None = None
    """Let cuDNN time its algorithms and keep the quickest."""
    detect_anomaly: bool = False
    """Have autograd name the operation that gives a NaN. It is slow."""
    inference_mode: bool = True
    """Score under torch.inference_mode rather than torch.no_grad."""
    enable_checkpointing: bool | None = True
    """Keep mlruns/checkpoints/RUN_ID/last.ckpt."""
    enable_progress_bar: bool | None = True
    """Show a bar in a terminal, and a line at each validation."""
    enable_model_summary: bool | None = False
    """Print Lightning's table of the modules."""
    default_root_dir: str | None = None
    """Where your own loggers and profilers write. Runs always go to ./mlruns."""
    logger: Any = None
    """Lightning loggers to add to MLflow, by class_path and init_args. With false, nothing is logged."""
    callbacks: Any = None
    """Lightning callbacks to add, by class_path and init_args, or as in --trainer.callbacks+=EarlyStopping."""
    plugins: Any = None
    """Lightning plugins to add, by class_path and init_args."""
    profiler: Any = None
    """simple, advanced, pytorch, or a class by class_path and init_args."""

    fixed: ClassVar[Mapping[str, tuple[Any, str]]] = {
        "accumulate_grad_batches": (
            1,
            "accumulation follows from data.batch_size and data.micro_batch_size; set those",
        ),
        "max_epochs": (-1, _BY_STEPS),
        "min_epochs": (0, _BY_STEPS),
        "limit_train_batches": (1.0, _BY_STEPS),
        "check_val_every_n_epoch": (1, "there are no epochs; set trainer.val_check_interval, in optimiser steps"),
        "overfit_batches": (0.0, "is not supported; set a small data.max_tokens"),
        "reload_dataloaders_every_n_epochs": (0, "there are no epochs"),
        "use_distributed_sampler": (False, "each rank takes its slice of one global batch, with no sampler"),
        "limit_predict_batches": (None, "there is no predict command"),
        "barebones": (False, "is not supported; set trainer.logger and trainer.enable_checkpointing to false"),
        "sync_batchnorm": (False, "the models have no batch norm"),
        "enable_autolog_hparams": (True, "the whole config is always recorded"),
        "model_registry": (None, "is not supported"),
    }

    @classmethod
    def flatten(cls, data: Any, prefix: str = "") -> dict[str, Any]:
        """Leaves out the values with which Lightning says that a key is not set."""
        if isinstance(data, Mapping):
            # On its own, -1 asks for a run without an end, which has no schedule.
            as_printed = data.get("max_epochs", 0) is None and data.get("max_time", 0) is None
            unset = {"use_distributed_sampler": True} | ({"max_steps": -1} if as_printed else {})
            data = {key: value for key, value in data.items() if key not in unset or repr(value) != repr(unset[key])}
        return super().flatten(data, prefix)

    def check(self) -> None:
        if self.precision_name not in (*_PRECISIONS.values(), "bf16-true"):
            raise SettingError(
                "precision", f"expected 32-true, bf16-mixed, 16-mixed, bf16-true or 64-true, got {self.precision!r}"
            )
        if isinstance(self.strategy, str) and self.strategy not in _STRATEGIES:
            raise SettingError("strategy", f"expected one of {', '.join(_STRATEGIES)}, got {self.strategy!r}")
        if self.strategy == "fsdp" and self.precision_name in ("16-mixed", "64-true"):
            raise SettingError("precision", "with fsdp, expected 32-true, bf16-mixed or bf16-true")
        if isinstance(self.max_time, str) and not re.fullmatch(r"\d+(:\d+){3}", self.max_time):
            raise SettingError("max_time", f"expected DD:HH:MM:SS, got {self.max_time!r}")
        if self.device_count == 0:
            raise SettingError("devices", f"expected auto, a count or a list of GPU numbers, got {self.devices!r}")
        for key in ("val_check_interval", "limit_val_batches", "limit_test_batches"):
            if isinstance(value := getattr(self, key), float) and value > 1:
                raise SettingError(key, f"expected a whole number, or a share of at most 1.0, got {value}")

    @property
    def precision_name(self) -> str:
        name = str(self.precision or "32")
        return _PRECISIONS.get(name, name)

    @property
    def device_count(self) -> int | None:
        """The processes per node. It is None for all the GPUs there are, and 0 if `devices` makes no sense."""
        if isinstance(self.devices, tuple):
            return len(self.devices)
        text = str(self.devices)
        if text in ("auto", "-1"):
            return None
        numbers = [part.strip() for part in text.split(",") if part.strip()]
        if not all(number.isdecimal() for number in numbers) or not numbers:
            return 0
        return len(numbers) if "," in text else int(text)

    @property
    def names_classes(self) -> bool:
        return any(getattr(self, key) not in (None, True, False, *_STRATEGIES) for key in OBJECT_KEYS)

    @property
    def validation_steps(self) -> int:
        """Optimiser steps between validations. A fraction is a share of the run."""
        interval = self.val_check_interval or 1.0
        return interval if isinstance(interval, int) else max(1, math.ceil(interval * self.max_steps - 1e-9))

    def resolved(self) -> Self:
        """Returns a copy with one spelling for the precision, and `fast_dev_run` written out as other settings."""
        changes: dict[str, Any] = {"precision": self.precision_name}
        if self.fast_dev_run:
            changes |= dict.fromkeys(("max_steps", "limit_val_batches", "limit_test_batches"), int(self.fast_dev_run))
            changes |= dict.fromkeys(("fast_dev_run", "logger", "enable_checkpointing"), False)
        return self.updated(changes)


@dataclass(frozen=True)
class MlflowConfig(Section):
    """Where in MLflow a run goes. A study chooses these itself."""

    experiment: str = "tidegsa"
    """The experiment's name."""
    run_name: str | None = None
    """The run's name; by default made from the architecture and the seed."""

    def check(self) -> None:
        if not self.experiment.strip():
            raise SettingError("experiment", "is empty")


@dataclass(frozen=True)
class RunConfig(Section):
    """The run."""

    seed_everything: int = bounded(0, least=0, most=2**32 - 1)
    """The seed of the initial weights and of the order of the data."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)

    fixed: ClassVar[Mapping[str, tuple[Any, str]]] = {
        "optimizer": (None, "name the optimiser in model.optim.name, and its arguments in model.optim.options"),
        "lr_scheduler": (None, "name the schedule in model.optim.schedule: wsd, cosine or a function of your own"),
        "ckpt_path": (None, "belongs to fit, validate and test; to begin from a model, set model.start.source"),
        "weights_only": (True, "a checkpoint is never unpickled"),
    }

    @classmethod
    def flatten(cls, data: Any, prefix: str = "") -> dict[str, Any]:
        """Lightning's `seed_everything: true` asks for any seed, so it leaves the one that is set."""
        flat = super().flatten(data, prefix)
        return {key: value for key, value in flat.items() if key != f"{prefix}seed_everything" or value is not True}

    @property
    def tokens_per_step(self) -> int:
        return self.data.batch_size * self.data.seq_len

    @property
    def tokens(self) -> int:
        """Tokens that the whole run trains on."""
        return self.tokens_per_step * self.trainer.max_steps

    def resolved(self, tokenizer_size: int) -> Self:
        """Returns a copy in which each null that follows another setting has its value."""
        model = self.model.with_recipe()
        arch = model.arch.resolved()
        if arch.vocab_size is None:
            arch = dataclasses.replace(arch, vocab_size=tokenizer_size)
        elif arch.vocab_size < tokenizer_size:
            raise SettingError(
                "model.arch.vocab_size",
                f"{arch.vocab_size} is smaller than the {tokenizer_size} ids of {self.data.tokenizer}; "
                "raise it, or remove it to take the tokenizer's",
            )
        return dataclasses.replace(self, model=dataclasses.replace(model, arch=arch), trainer=self.trainer.resolved())

    def tuned(self, values: Mapping[str, Any]) -> Self:
        """Returns a resolved config with some keys changed.

        Under the classic recipe, a `table_weight_decay` that equals `weight_decay` changes along with it.
        """
        optim = self.model.optim
        follows = self.model.recipe == "classic" and optim.table_weight_decay == optim.weight_decay
        released = {"model.optim.table_weight_decay": None} if follows else {}
        config = self.updated(released | dict(values))
        return dataclasses.replace(config, model=config.model.with_recipe())
