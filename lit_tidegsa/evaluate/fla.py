"""The contents of a flash-linear-attention GSA2 folder, for those who want no model built from them."""

from pathlib import Path

from torch import Tensor

from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.train.stored import fla
from lit_tidegsa.train.stored.folders import Folder


def read_fla(folder: Path) -> tuple[ArchConfig, dict[str, Tensor]]:
    """The architecture and weights under our names. Nothing checks that they fit each other."""
    files = Folder(str(folder), folder)
    config = files.settings("config.json")
    config.choice("model_type", (fla.MODEL_TYPE,), default=None)
    stored = fla.read(files, config)
    return stored.arch, stored.weights
