"""What each parameter is for, which decides its optimiser, its learning rate and its weight decay."""

import operator
from collections.abc import Mapping
from typing import Literal, get_args

from torch import nn

from lit_tidegsa.util.errors import UserError, nearest

Role = Literal["matrix", "table", "head", "router", "convolution", "vector"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d)
_THINNEST_MATRIX = 8


def roles_of(model: nn.Module) -> dict[str, Role]:
    """Returns the role of every trainable parameter, by name.

    A module may state roles in `roles`, a mapping from the name of a parameter or a child. The outermost statement
    holds. Whatever has fewer than two dimensions is a vector.
    """
    stated: dict[int, Role] = {}
    for module in model.modules():
        for target, role in _stated(module).items():
            for name, parameter in module.named_parameters():
                if f"{name}.".startswith(f"{target}."):
                    stated.setdefault(id(parameter), role)
        for parameter in module.parameters(recurse=False):
            stated.setdefault(id(parameter), _by_layer(module, parameter))
    trainable = {name: one for name, one in model.named_parameters() if one.requires_grad}
    return {name: stated[id(one)] if one.ndim > 1 else "vector" for name, one in trainable.items()}


def _stated(module: nn.Module) -> Mapping[str, Role]:
    roles: Mapping[str, Role] = getattr(module, "roles", {})
    for target, role in roles.items():
        where = f"{type(module).__name__}.roles"
        if role not in get_args(Role):
            raise UserError(f"{where}: {role!r} is not a role. {nearest(str(role), get_args(Role))}")
        try:
            operator.attrgetter(target)(module)
        except AttributeError:
            raise UserError(f"{where}: the module has no parameter or child called {target!r}") from None
    return roles


def _by_layer(layer: nn.Module, parameter: nn.Parameter) -> Role:
    """A bare parameter that states no role is taken for one matrix or a stack of them, unless it is very thin."""
    if isinstance(layer, nn.Embedding):
        return "table"
    if isinstance(layer, _CONVOLUTIONS):
        return "convolution"
    is_wide = min(parameter.shape[-2:], default=0) >= _THINNEST_MATRIX
    return "matrix" if isinstance(layer, nn.Linear) or is_wide else "convolution"
