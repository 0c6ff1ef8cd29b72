"""What a model costs. Each module states its own work in `own_cost`, beside its `forward`; this file adds them up."""

from dataclasses import dataclass
from fractions import Fraction

from torch import nn

QUANTITIES = ("params", "lookup_params", "matrix_params", "flops_per_token", "train_flops", "state_size")


@dataclass(frozen=True)
class Cost:
    """A module's own share of the costs, without its children's."""

    flops: int | Fraction = 0
    """Forward FLOPs a token, at 2 a multiply-add. Look-ups, norms and activations are free."""
    state: int = 0
    """Numbers that one sequence carries while decoding, convolution tails aside."""
    lookup_params: int = 0
    """Parameters that are read by token id."""
    reused_params: int = 0
    """Look-up parameters that this module also multiplies by: a tied head."""


def count_costs(model: nn.Module, seq_len: int, tokens: int) -> dict[str, int | float]:
    """Each of `QUANTITIES` for a model, on any device, that trains on `tokens` in sequences of `seq_len`."""
    shares: list[Cost] = [own(seq_len) for module in model.modules() if (own := getattr(module, "own_cost", None))]
    params = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    lookup = sum(share.lookup_params for share in shares)
    flops = 3 * sum(Fraction(share.flops) for share in shares)
    return {
        "params": params,
        "lookup_params": lookup,
        "matrix_params": params - lookup + sum(share.reused_params for share in shares),
        "flops_per_token": _number(flops),
        "train_flops": _number(flops * tokens),
        "state_size": sum(share.state for share in shares),
    }


def _number(value: Fraction | int) -> int | float:
    return int(value) if value.denominator == 1 else float(value)
