"""Opening a trained model, whatever form it was stored in."""

from os import PathLike
from pathlib import Path

from lit_tidegsa.errors import UserError
from lit_tidegsa.evaluate.fla import read_fla
from lit_tidegsa.nn.decoder import Decoder


def load_model(model: str | PathLike[str], trust_code: bool) -> Decoder:
    """The fp32 model in a checkpoint or a flash-linear-attention folder."""
    path = Path(model)
    if path.is_dir():
        arch, weights = read_fla(path)
    else:
        from lit_tidegsa.train.checkpoint import read_checkpoint

        saved = read_checkpoint(path)
        arch, weights = saved.config.model.arch, saved.weights
    if arch.imported_mixers and not trust_code:
        names = ", ".join(arch.imported_mixers)
        raise UserError(f"{path}: its model would import {names}. If you trust that code, pass trust_code=True")
    decoder = Decoder(arch)
    try:
        decoder.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"{path}: its weights do not fit its own settings. {error}") from None
    return decoder
