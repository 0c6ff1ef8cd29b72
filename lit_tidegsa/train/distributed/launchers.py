"""What `torchrun` and SLURM's `srun` tell a process about its run."""

import os

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.util.errors import SettingError


def is_follower() -> bool:
    """Whether this is any rank but 0."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", *(["SLURM_PROCID"] if _under_srun() else []))
    return any(os.environ.get(name, "0") not in ("", "0") for name in names)


def placed(config: RunConfig) -> RunConfig:
    """Returns the config with the launcher's nodes and devices. Refuses a config that states other numbers."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher, ranks, here = "torchrun", int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ.get("GROUP_WORLD_SIZE") or ranks // here)
    elif _under_srun() and int(os.environ["SLURM_NTASKS"]) > 1:
        launcher, ranks, nodes = "srun", int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
        here = ranks // nodes
    else:
        return config
    trainer = config.trainer
    if ranks != nodes * here:
        raise SettingError("trainer.devices", f"{launcher} spread {ranks} ranks unevenly over {nodes} nodes")
    for key, given, found in (("devices", trainer.device_count, here), ("num_nodes", trainer.num_nodes, nodes)):
        if given not in (found, None if key == "devices" else 1):
            raise SettingError(f"trainer.{key}", f"is {given}, but {launcher} started {found}; set it so, or remove it")
    devices = here if trainer.device_count is None else trainer.devices
    return config.updated({"trainer.devices": devices, "trainer.num_nodes": nodes})


def _under_srun() -> bool:
    """Whether srun started this process. It uses Lightning's test, since Lightning then takes the ranks from SLURM."""
    return "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
