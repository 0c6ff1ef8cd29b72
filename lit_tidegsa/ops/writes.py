"""What every back end is given."""

from typing import NamedTuple

from torch import Tensor


class Writes(NamedTuple):
    """One memory's inputs: all that decides its state, which the queries do not.

        S_t = (I − a (b ⊙ a)ᵀ) Diag(exp g) S_{t−1} + a (c ⊙ p)ᵀ

    Shapes have been checked, and none is empty. The tensors may have any strides, and differ in dtype.
    """

    address: Tensor
    """a, [B, T, H, A]."""
    payload: Tensor
    """p, [B, T, H, P]."""
    log_decay: Tensor
    """g ≤ 0, [B, T, H, A]. It may be −inf."""
    erase: Tensor | None
    """b, [B, T, H, A]. None erases nothing."""
    write: Tensor | None
    """c, [B, T, H, P]. None writes everything."""
    state: Tensor | None
    """S_0, [B, H, A, P], in fp32 or wider. None is zero."""
    oja: bool
    """A query [B, T, H, P] reads S q, shaped like the address. Otherwise one [B, T, H, A] reads Sᵀ q."""
