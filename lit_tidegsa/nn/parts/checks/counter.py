"""Counts the work of a call with the formulas of `torch.utils.flop_counter`, as a range.

A count has to be a range, because the convention charges only the useful work: half of a causal product, and the
recurrent form of a memory that is computed in chunks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lit_tidegsa.util.torch_private import TorchDispatchMode, tree_leaves

_LONGEST_SHORT_CONVOLUTION = 16
_SIMPLE = (
    *("_local_scalar", "_log_softmax", "_safe_softmax", "_softmax", "_to_copy", "_unsafe_view", "arange", "bernoulli"),
    *("cat", "clone", "constant_pad", "copy", "cum", "div", "eye", "fill", "flip", "full", "gather", "index", "masked"),
    *("native_dropout", "native_layer_norm", "new_", "nonzero", "normal", "ones", "rand", "repeat", "roll", "scalar"),
    *("scatter", "sort", "stack", "topk", "tril", "triu", "uniform", "where", "zero"),
    *("_unique", "argsort", "bincount", "embedding", "histc", "searchsorted", "unique", "unsafe_split"),
)
"""Name prefixes of the operators that do only a few FLOPs per number, besides those that PyTorch tags as such."""


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of a call, as totals. Work that does not depend on the input `x` counts only in `most`."""

    def __init__(self, x: Tensor) -> None:
        from torch.utils.flop_counter import flop_registry  # It imports Triton, which most commands do without.

        super().__init__()
        self._formulas = flop_registry
        self.certain = 0.0
        """The FLOPs of products with dense weights, and of fused attention over the keys that its mask allows."""
        self.most = 0.0
        """An upper bound: all products in full, plus two FLOPs for each number that any other operator touches."""
        self._length, self._from_input, self._unwritten = x.shape[1], {_address(x)}, set[int]()
        self._other, self._share, self._unknown = 0.0, 0.5, False

    @property
    def likely(self) -> float:
        """The FLOPs of the other products, times the share that the sparsest mask keeps, which is at most half."""
        return self._other * self._share

    @property
    def complete(self) -> bool:
        """Whether all work was counted. An FFT, a fused RNN or a kernel that fills an empty tensor cannot be."""
        return not self._unknown and not self._unwritten

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out, name = func(*args, **kwargs), func.overloadpacket.__name__
        given, made = ([x for x in tree_leaves(one) if isinstance(x, Tensor)] for one in ((args, kwargs), out))
        live = any(map(self._is_live, given))
        if name.startswith("_scaled_dot_product"):
            self._attention(dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs)
        elif (formula := self._formulas.get(func.overloadpacket)) is not None:
            flops = formula(*args, **kwargs, out_val=out)
            self.most += flops
            if live:
                self._product(name, flops, given, made[0])
        elif "empty" in name:
            live = False
        elif not func.is_view or name == "lift_fresh":
            self.most += 2 * max((x.numel() for x in given + made), default=0)
            tagged = {torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.inplace_view} & set(func.tags)
            self._unknown |= not tagged and not name.startswith(_SIMPLE) and any(x.numel() > 1 for x in given)
        for address in map(_address, made) if not func.is_view else ():
            (self._from_input.add if live else self._from_input.discard)(address)
            (self._unwritten.add if "empty" in name and address else self._unwritten.discard)(address)
        return out

    def _is_live(self, x: Tensor) -> bool:
        return _address(x) in self._from_input

    def _product(self, name: str, flops: float, given: list[Tensor], out: Tensor) -> None:
        if "conv" in name:
            # The outputs that padding adds are cut off again.
            flops *= min(1, self._length / out.shape[2]) if out.ndim == 3 else 1
            certain = math.prod(given[1].shape[2:]) <= _LONGEST_SHORT_CONVOLUTION
        else:
            operands = given[1:3] if "add" in name else given[:2]
            certain = any(not self._is_live(x) and _density(x) > 0.99 for x in operands)
            if not certain:
                self._share = min(self._share, *(_density(x) or 1 for x in operands))
        if certain:
            self.certain += flops
        else:
            self._other += flops

    def _attention(self, given: dict[str, Any]) -> None:
        """Counts a fused attention call.

        PyTorch has no formula for it on a CPU, and those for a GPU ignore the mask.
        """
        q, k, v = given["query"], given["key"], given["value"]
        flops = 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        mask = given.get("attn_mask", given.get("attn_bias"))
        share = 0.5 if given.get("is_causal") else 1.0
        if mask is not None:
            share = min(share, _density(mask if mask.dtype == torch.bool else mask > -1e3))
        self.most += flops
        self.certain += flops * share


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0


def _density(x: Tensor) -> float:
    return int(x.count_nonzero()) / max(x.numel(), 1) if x.layout == torch.strided else 0
