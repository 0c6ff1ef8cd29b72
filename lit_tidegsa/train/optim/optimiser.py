"""The one optimiser that Lightning sees. It routes each parameter, by its role, to the optimiser that updates it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn

from lit_tidegsa.config.optim import SHARED_ARGUMENTS, OptimConfig
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.layers import Linear
from lit_tidegsa.nn.parts.kinds import OPTIMISER, Named
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.nn.parts.options import converted
from lit_tidegsa.nn.roles import Role, roles_of
from lit_tidegsa.train.optim.adamw import AdamW
from lit_tidegsa.train.optim.muon import Muon

Roles = Mapping[nn.Parameter, Role]
Factors = Mapping[torch.Tensor, float]


class Optimiser(torch.optim.Optimizer):
    """Holds the named optimiser, and AdamW for the parameters that the named one does not get.

    Its groups and its state are theirs, in that order, so its `state_dict` has PyTorch's usual layout. Each
    group's learning rate is its `lr_ratio` times the one rate that the schedule sets.
    """

    def __init__(
        self, roles: Roles, config: OptimConfig, row_tables: Iterable[nn.Parameter] = (), slowed: Factors | None = None
    ) -> None:
        """`config` is resolved. `table_rows` applies to `row_tables`, and `slowed` has matrices' further ratios."""
        shared = config.name == "muon" or (config.matrices_only and config.name != "adamw")
        own = {one: role for one, role in roles.items() if role == "matrix" or not shared}
        rest = {one: role for one, role in roles.items() if one not in own}
        parts = (config.name, own), ("adamw", rest)
        self.inner = [_build(name, part, config, slowed or {}) for name, part in parts if part]
        for inner in self.inner:
            if type(inner) is AdamW:
                inner.touched_only = set(row_tables if config.table_rows == "touched" else ())
        super().__init__([group for inner in self.inner for group in inner.param_groups], {})
        self._ratios = [group["lr_ratio"] for group in self.param_groups]
        self.set_rate(cast(float, config.lr))

    @classmethod
    def of(cls, model: Decoder, config: OptimConfig, products: torch.dtype = torch.float32) -> "Optimiser":
        """The optimiser of a model whose matrix products are of that type."""
        roles = {model.get_parameter(name): role for name, role in roles_of(model).items()}
        tables = [one for table in model.row_tables().values() for one in table.parameters()]
        optimiser = cls(roles, config, tables, _too_wide(model, config))
        for inner in optimiser.inner:
            if isinstance(inner, Muon) and products.itemsize < 4:
                inner.products = torch.bfloat16
        return optimiser

    @property
    def rate(self) -> float:
        """The learning rate that the groups follow, read from the first group, which a callback may have changed."""
        return float(self.param_groups[0]["lr"] / (self._ratios[0] or 1))

    def set_rate(self, rate: float) -> None:
        for group, ratio in zip(self.param_groups, self._ratios, strict=True):
            group["lr"] = rate * ratio  # A new object, which nobody else can assign.
        self.note_rates()

    def note_rates(self) -> None:
        self._noted = [group["lr"] for group in self.param_groups]

    def rate_was_assigned(self) -> bool:
        """Whether other code has assigned a learning rate since the last note, even one of the same value."""
        return [id(group["lr"]) for group in self.param_groups] != list(map(id, self._noted))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rates = [group["lr"] for group in self.param_groups]
        with torch.no_grad():
            for inner in self.inner:
                inner.step()
        for group, rate in zip(self.param_groups, rates, strict=True):
            if group["lr"] == rate:  # An optimiser may write the same value back, which is no callback's doing.
                group["lr"] = rate
        self._gather()
        return loss

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        for inner, first, _ in self._spans():
            part = inner.state_dict()
            whole["state"] |= {first + index: state for index, state in part["state"].items()}
            whole["param_groups"] += [_shifted(group, first) for group in part["param_groups"]]
            whole = part | whole
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for inner, first, stop in self._spans():
            state = {index - first: one for index, one in state_dict["state"].items() if first <= index < stop}
            own = [_shifted(next(groups), -first) for _ in inner.param_groups]
            inner.load_state_dict(state_dict | {"state": state, "param_groups": own})
        self._gather()
        self.note_rates()

    def _spans(self) -> Iterator[tuple[torch.optim.Optimizer, int, int]]:
        """Yields each optimiser with the range of numbers that its parameters have in the whole `state_dict`."""
        stop = 0
        for inner in self.inner:
            first, stop = stop, stop + sum(len(group["params"]) for group in inner.param_groups)
            yield inner, first, stop

    def _gather(self) -> None:
        self.param_groups = [group for inner in self.inner for group in inner.param_groups]
        self.state = defaultdict(dict, {key: one for inner in self.inner for key, one in inner.state.items()})


def _too_wide(model: Decoder, config: OptimConfig) -> Factors:
    """Returns a factor on the learning rate of each Linear that has more inputs than `fan_in_limit` allows.

    A step of a given size per entry changes a layer's output in proportion to its number of inputs. Without the factor,
    the down projection of a control's very wide MLP is trained so fast that the control loses to the plain model.
    """
    most = (config.fan_in_limit or 0) * model.arch.d_model
    weights = [module.weight for module in model.modules() if isinstance(module, Linear | nn.Linear)]
    return {weight: most / weight.shape[1] for weight in weights if 0 < most < weight.shape[1]}


def _build(name: str | None, roles: Roles, config: OptimConfig, slowed: Factors) -> torch.optim.Optimizer:
    """Builds one optimiser. Parameters with equal settings share a group, and the vectors have the last."""
    settings: dict[Role, tuple[bool, Any, Any]] = {
        "matrix": (False, config.matrix_lr_ratio, config.weight_decay),
        "table": (False, config.table_lr_ratio, config.table_weight_decay),
        "vector": (True, 1.0, 0.0),
    }
    members = defaultdict(list)
    for parameter, role in roles.items():
        is_vector, ratio, decay = settings.get(role, (False, 1.0, config.weight_decay))
        members[is_vector, ratio * slowed.get(parameter, 1) if role == "matrix" else ratio, decay].append(parameter)
    groups = [
        {"params": members[key], "lr": cast(float, config.lr) * key[1], "lr_ratio": key[1], "weight_decay": key[2]}
        for key in sorted(members, key=lambda key: (key[0], key[1] != 1))
    ]
    part = Named(OPTIMISER, cast(str, name))
    options = converted(part, config.options if name == config.name else {}, SHARED_ARGUMENTS)
    return find(part)(groups, **shared_arguments(find(part), config) | options)


def shared_arguments(optimiser: type, config: OptimConfig) -> dict[str, Any]:
    """Returns the keys of `config` that an optimiser takes, unless its own default has another form, as three betas."""
    signature, found = inspect.signature(optimiser).parameters, {}
    for key in signature.keys() & SHARED_ARGUMENTS:
        default, value = signature[key].default, getattr(config, key)
        if default in (None, inspect.Parameter.empty) or _length(default) == _length(value):
            found[key] = value
    return found


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, tuple | list) else None


def _shifted(group: dict[str, Any], by: int) -> dict[str, Any]:
    return group | {"params": [index + by for index in group["params"]]}
