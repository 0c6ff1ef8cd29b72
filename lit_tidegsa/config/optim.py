"""The settings under `model.optim`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from lit_tidegsa.nn.parts.kinds import OPTIMISER, SCHEDULE, Named
from lit_tidegsa.nn.recipes import Recipe, optim_recipe
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.schema import Section, bounded

SHARED_ARGUMENTS = ("lr", "weight_decay", "betas", "eps")
"""The keys that any optimiser is given, if it takes them."""


@dataclass(frozen=True)
class OptimConfig(Section):
    """The optimiser and its schedule. A null takes its value from model.recipe."""

    open_blocks = ("options", "schedule_options")

    name: str | None = None
    """The optimiser: muon (with AdamW outside the hidden matrices), adamw, or a torch.optim.Optimizer's import path."""
    matrices_only: bool = False
    """Apply your own optimiser only to the hidden matrices, as muon is applied. AdamW updates the rest."""
    schedule: str | None = None
    """The schedule after the warm-up: wsd (constant, then linear decay), cosine, or a function's import path."""
    lr: float | None = bounded(None, least=0)
    """The peak learning rate. Each parameter group's learning rate is a multiple of it."""
    matrix_lr_ratio: float | None = bounded(None, above=0)
    """The learning rate of the hidden matrices, as a multiple of lr."""
    fan_in_limit: float | None = bounded(None, least=0)
    """A hidden Linear with more inputs than this times d_model gets a learning rate that is lower in proportion, so
    that a very wide MLP is not trained too fast. 0 turns this off."""
    table_lr_ratio: float | None = bounded(None, least=0)
    """The learning rate of an untied embedding and of every token table, as a multiple of lr."""
    betas: tuple[float, float] | None = bounded(None, least=0, most=0.999999)
    """Adam's two decay rates."""
    eps: float = bounded(1e-8, above=0)
    """Adam's epsilon."""
    weight_decay: float | None = bounded(None, least=0)
    """The weight decay of matrices, routers, convolutions and the head; not of gains, biases or decay parameters."""
    table_weight_decay: float | None = bounded(None, least=0)
    """The weight decay of an untied embedding and of every token table."""
    warmup: float | None = bounded(None, least=0, most=1)
    """The share of max_steps spent warming up."""
    cooldown: float | None = bounded(None, least=0, most=1)
    """The share of max_steps over which wsd's learning rate falls."""
    min_lr_ratio: float | None = bounded(None, least=0, most=1)
    """The learning rate at the last step, as a share of the peak."""
    z_loss: float = bounded(0.0, least=0)
    """Weight of the squared log-partition in the training objective. No reported loss includes it."""
    table_rows: Literal["all", "touched"] = "all"
    """The rows of TIDE's tables that a step updates. With touched, a row outside the batch neither decays nor moves."""
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The optimiser's other arguments, such as muon's momentum."""
    schedule_options: dict[str, Any] = field(default_factory=dict, hash=False)
    """The options of a schedule named by import path."""

    def check(self) -> None:
        for part in self.parts:
            try:
                part.kind.split(part.name)
            except SettingError as error:
                raise SettingError(error.key.removeprefix("model.optim."), error.problem) from None
        for key in ("lr", "weight_decay"):
            if key in self.options:
                raise SettingError(f"options.{key}", f"set model.optim.{key} instead")
        if self.table_rows == "touched" and not self.adamw_has_tables:
            raise SettingError("table_rows", f"touched needs AdamW, not {self.name}, on the tables; set matrices_only")

    @property
    def parts(self) -> list[Named]:
        """The optimiser and the schedule, unless they are left to the recipe."""
        return [Named(kind, name) for kind, name in ((OPTIMISER, self.name), (SCHEDULE, self.schedule)) if name]

    @property
    def adamw_has_tables(self) -> bool:
        return self.name is None or self.name in OPTIMISER.built_in or self.matrices_only

    def unread(self) -> set[str]:
        """The keys that have no effect with this optimiser and schedule. A user's schedule may read any."""
        if self.schedule not in SCHEDULE.built_in:
            return set()
        unread = {"matrices_only"} if self.name in OPTIMISER.built_in else set()
        return unread | ({"cooldown"} if self.schedule == "cosine" else set())

    def with_recipe(self, recipe: Recipe, d_model: int) -> Self:
        values = optim_recipe(recipe, d_model, self.name, self.weight_decay)
        return replace(self, **{key: value for key, value in values.items() if getattr(self, key) is None})
