"""Decides how each parameter of a decoder is spread over the ranks, and what is exchanged for it in a pass.

| parameter | a rank holds | exchanged |
|---|---|---|
| Token table | Some columns | The rows that were read, and their gradients |
| Vector | All of it | Its gradient, once per step |
| Any other | Some rows, by FSDP2 | The weight, in 16 bits if autocast would cast it, and its fp32 gradient |

Vectors stay whole because FSDP would round them with the matrices, and gains and decays need their precision.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.decoder import Block, Decoder
from lit_tidegsa.nn.layers import Linear, Table
from lit_tidegsa.nn.mixers.features import ShortConv
from lit_tidegsa.train.distributed.tables import ShardedTable
from lit_tidegsa.train.speed import keeps_layers_gathered, number_types

_CAST_BY_AUTOCAST = (Linear, ShortConv, nn.Linear, nn.Conv1d)


def shard(decoder: Decoder, pieces: Iterable[nn.Module], mesh: DeviceMesh, config: RunConfig) -> None:
    """Shards each of a decoder's pieces as it is filled, so that no rank ever holds the whole model."""
    stored, computed = number_types(config.trainer.precision_name)
    tokens = config.data.micro_batch(mesh.size()) * config.data.seq_len
    tied = decoder.embedding if decoder.head is None else None
    for piece in pieces:
        piece.to(stored)
        for table in piece.modules():
            if type(table) is Table and table is not tied:
                ShardedTable.convert(table, mesh, tokens)
        if isinstance(piece, Block):
            _fully_shard(piece, mesh, computed, reshard=not keeps_layers_gathered(config))
    # The rest stays gathered after the forward pass, since the loss reads the head outside of it.
    _fully_shard(decoder, mesh, computed, reshard=False)
    register_fsdp_forward_method(decoder, "hidden_and_loss")


def _fully_shard(module: nn.Module, mesh: DeviceMesh, computed: torch.dtype, reshard: bool) -> None:
    apart = {one for one in module.parameters() if one.ndim < 2 or hasattr(one, "to_local")}
    owners = [owner for owner in module.modules() if not apart.issuperset(owner.parameters(recurse=False))]
    narrow = all(isinstance(owner, _CAST_BY_AUTOCAST) for owner in owners)
    policy = MixedPrecisionPolicy(computed if narrow else None, torch.float32, cast_forward_inputs=False)
    fully_shard(module, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, ignored_params=apart)
