"""Opening a trained model, whatever form it was stored in."""

from os import PathLike
from pathlib import Path

from lit_tidegsa.errors import UserError
from lit_tidegsa.evaluate.fla import read_fla
from lit_tidegsa.nn.decoder import Decoder


def load_model(model: str | PathLike[str]) -> Decoder:
    """The fp32 model in a checkpoint or a flash-linear-attention folder."""
    path = Path(model)
    if path.is_dir():
        arch, weights = read_fla(path)
    else:
        from lit_tidegsa.train.checkpoint import read_checkpoint

        saved = read_checkpoint(path)
        arch, weights = saved.config.model.arch, saved.weights
    decoder = Decoder(arch)
    try:
        decoder.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"{path}: its weights do not fit its own settings. {error}") from None
    return decoder
