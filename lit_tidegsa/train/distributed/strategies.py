"""Which of Lightning's strategies a run can use."""

from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.train.lightning_private import ddp_arguments, starts_ranks_as_commands
from lit_tidegsa.util.errors import UserError


def adapt(strategy: Strategy, config: RunConfig, by_command: bool = False) -> None:
    """Refuses a strategy that a run cannot use, and turns off DDP's static graph if there are micro-batches.

    A command records its run in the process that it began in, so there DDP may not spawn or fork its rank 0.
    """
    if isinstance(strategy, SingleDeviceStrategy):
        return
    if type(strategy) is not DDPStrategy or (by_command and not starts_ranks_as_commands(strategy)):
        choices = "auto, ddp or fsdp" if by_command else "a kind of ddp, or `lightning fit` with fsdp"
        raise UserError(f"trainer.strategy: this {type(strategy).__name__} is not supported; use {choices}")
    # A static graph allows one backward pass per step. Like this search, it also lets parameters go unused.
    if config.data.micro_batch_size and ddp_arguments(strategy).pop("static_graph", False):
        ddp_arguments(strategy)["find_unused_parameters"] = True
