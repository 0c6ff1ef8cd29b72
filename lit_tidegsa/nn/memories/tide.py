"""TIDE (arXiv:2605.06216): token-memory banks, looked up once per pass and routed into the layers.

It is not a `TokenMemory`, because its routers are parameters of the layers and read the MLP's input.
"""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from lit_tidegsa.nn.backend import BackendChoice
from lit_tidegsa.nn.config import ArchConfig, TideConfig
from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.draws import Draws
from lit_tidegsa.nn.layers import Linear, RMSNorm, Table
from lit_tidegsa.nn.roles import Role
from lit_tidegsa.ops.banks import BanksJob, Memory, look_up, mix
from lit_tidegsa.ops.precision import compute_dtype


def keys_read(tide: TideConfig) -> set[str]:
    """The keys under `tide` that affect a model with these settings."""
    if not tide.banks:
        return {"banks"}
    unread = {"router_bias"} if tide.router != "context" else set()
    return set(TideConfig.types()) - unread - ({"bank_dim"} if tide.tables == "input" else set())


class Banks(nn.Module):
    """M_k(v) = RMSNorm(E_k[v]) for k = 1..K."""

    def __init__(self, arch: ArchConfig, vocab_size: int, backend: str) -> None:
        super().__init__()
        own = arch.tide.banks if arch.tide.tables == "own" else 0
        self.tables = nn.ModuleList(Table(vocab_size, arch.bank_size) for _ in range(own))
        self.norms = nn.ModuleList(RMSNorm(arch.bank_size, arch.norm_eps) for _ in range(arch.tide.banks))
        self.eps, self.uses = arch.norm_eps, len(arch.tide_layers)
        self.choice = BackendChoice(BanksJob(arch.tide.banks, arch.bank_size), backend)
        self.sparse = False
        """Give each table's gradient as a sparse tensor of the rows that were read. Few optimisers take one."""

    def forward(self, ids: Tensor, embedded: Tensor) -> list[Memory]:
        """Token ids [B, T] and their input embedding [B, T, d] to the memory, once for each layer that mixes it."""
        gains = torch.stack([cast(RMSNorm, norm).weight for norm in self.norms])
        backend = self.choice(ids.device, compute_dtype(embedded))
        if tables := self.plain_tables():
            return look_up(ids.flatten(), tables, gains, self.eps, self.uses, backend, self.sparse)
        rows = [table(ids).flatten(0, 1) for table in self.tables] or [embedded.flatten(0, 1)] * len(self.norms)
        return look_up(torch.arange(ids.numel(), device=ids.device), rows, gains, self.eps, self.uses, backend)

    def plain_tables(self) -> list[nn.Parameter]:
        """Returns the tables' weights if all can be indexed directly, and otherwise an empty list.

        A packed or sharded table must be called to get its rows.
        """
        tables = [table.weight for table in self.tables if type(table) is Table]
        return tables if len(tables) == len(self.tables) else []


class Injection(nn.Module):
    """One layer's term: m = Σ_k a_k M_k(v) with a = softmax(W_r n). The last of the K + 1 banks is zero."""

    roles: ClassVar[dict[str, Role]] = {"router": "router"}

    def __init__(self, arch: ArchConfig) -> None:
        super().__init__()
        tide = arch.tide
        self.banks, self.bank_size = tide.banks, arch.bank_size
        self.choices = tide.banks + tide.null_bank
        self.router = Linear(arch.d_model, self.choices, tide.router_bias) if tide.router == "context" else None
        self.logits = nn.Parameter(torch.empty(self.choices)) if tide.router == "static" else None
        self.out = Linear(arch.bank_size, arch.d_model) if arch.bank_size != arch.d_model else None

    def draw(self, draws: Draws) -> None:
        if self.logits is not None:
            draws.normal(self.logits, "logits")

    def weights(self, n: Tensor) -> Tensor:
        """Returns the routing weights a, which are [B, T, K + 1] with a null bank and [B, T, K] without."""
        if self.router is not None:
            return self.router(n).softmax(-1)
        logits = n.new_zeros(self.choices) if self.logits is None else self.logits
        return logits.softmax(-1).expand(*n.shape[:-1], -1)

    def forward(self, n: Tensor, memory: Memory) -> Tensor:
        """The MLP's input [B, T, d] and the memory to m, [B, T, d]."""
        m = mix(self.weights(n), memory).to(n.dtype)
        return m if self.out is None else self.out(m)

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(flops=2 * self.banks * self.bank_size)
