"""`trainer.strategy: fsdp`: each rank holds a slice of the weights, gradients and moments, as `shards` lays out.

Checkpoints are whole, and the same as one process writes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from lit_tidegsa.data.batches import IGNORE, Batch
from lit_tidegsa.train.distributed.shards import shard
from lit_tidegsa.train.gradients import average
from lit_tidegsa.train.module import LanguageModel


class Sharded(ModelParallelStrategy):
    """Lightning's FSDP2 strategy, changed to keep the optimiser's own order of state and to load without unpickling."""

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        def whole(x: Any) -> Any:
            x = x.full_tensor() if isinstance(x, DTensor) else x
            return x if not isinstance(x, Tensor) else x.cpu() if self.is_global_zero else None

        content = optimizer.state_dict()
        state = {index: {key: whole(x) for key, x in one.items()} for index, one in content["state"].items()}
        return content | {"state": state}

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (content,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

        def share(x: Any, like: Tensor) -> Any:
            if not isinstance(x, Tensor) or not x.ndim or not isinstance(like, DTensor):
                return x
            dim = cast(Shard, like.placements[0]).dim
            placements = like.placements if x.shape[dim : dim + 1] == like.shape[dim : dim + 1] else [Replicate()]
            return distribute_tensor(x, like.device_mesh, placements, src_data_rank=None).clone()

        state = {i: {key: share(x, parameters[i]) for key, x in one.items()} for i, one in content["state"].items()}
        optimizer.load_state_dict(content | {"state": state})


class ShardedModel(LanguageModel):
    def take(self, pieces: Iterable[nn.Module]) -> None:
        """Keeps the pieces for `setup`, since sharding them needs the process group."""
        self._pieces = pieces

    def setup(self, stage: str) -> None:
        if not isinstance(self.decoder, FSDPModule):
            mesh = self.trainer.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
            shard(self.decoder, self._pieces, mesh, self.config)

    def configure_model(self) -> None:
        """The strategy demands this hook, but changes the default type within it, and so the start values."""

    def micro_batches(self, batch: Batch) -> list[Batch]:
        """Every pass is a collective, so a rank with fewer rows adds passes in which nothing is scored."""
        own, data, ranks = super().micro_batches(batch), self.config.data, self.trainer.world_size
        idle = Batch(batch.inputs[:1], torch.full_like(batch.targets[:1], IGNORE))
        return own + [idle] * (math.ceil(data.rank_batch(ranks) / data.micro_batch(ranks)) - len(own))

    def average_the_rest(self) -> None:
        average([one for one in self.parameters() if one.requires_grad and not isinstance(one, DTensor)])

    def _shared_cast(self) -> None:
        """FSDP gathers the weights in the compute type itself."""

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._reshard()
        super().on_before_optimizer_step(optimizer)

    def on_validation_epoch_end(self) -> None:
        self._reshard()
        super().on_validation_epoch_end()

    on_test_epoch_end = on_validation_epoch_end

    def _reshard(self) -> None:
        """Drops the gathered weights that a forward pass with no backward pass has left, before they go stale."""
        for module in self.decoder.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
