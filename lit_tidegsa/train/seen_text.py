"""The text that a stored model has seen in training, which includes that of the models that it started from."""

import contextlib
import re
from pathlib import Path

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.corpus import Corpus, TokenFiles
from lit_tidegsa.data.splits import HELD_OUT
from lit_tidegsa.data.trained_on import find_tokens, shares_trained_on
from lit_tidegsa.formats.opening import open_stored
from lit_tidegsa.util.errors import UserError


def seen_corpora(config: RunConfig | None, fingerprint: str | None) -> list[TokenFiles]:
    """Returns the corpora that a model was trained on: its own, then those of the models it was warm-started from.

    The list stops at the first that is unavailable. The arguments are the config and the data fingerprint of its run.
    """
    corpora, followed = {}, set()
    while config and fingerprint and not config.data.task_name and (files := find_tokens(config.data, fingerprint)):
        corpora[fingerprint] = files
        start, parts, config = config.model.start, config.model.arch.part_names, None
        if start.source is None or start.fingerprint in followed:
            break
        followed.add(start.fingerprint)
        with contextlib.suppress(UserError, OSError, RuntimeError):
            # A model on the hub is not downloaded again for a check.
            if Path(start.source).expanduser().exists() or re.fullmatch("[0-9a-f]{32}", start.source):
                stored = open_stored(start.source, trusted=parts)
                if stored.fingerprint == start.fingerprint:
                    config, fingerprint = (origin := stored.origin()).config, origin.data_fingerprint
    return list(corpora.values())


def held_out_overlap(corpus: Corpus, seen: list[TokenFiles]) -> dict[str, float] | None:
    """The share of each held-out split that is in the training text of `seen`. None if that is empty."""
    if not seen:
        return None
    if [files.fingerprint for files in seen] == [corpus.fingerprint]:
        return corpus.overlap
    shares = shares_trained_on([corpus.ids(split) for split in HELD_OUT], corpus.tokenizer, seen)
    return dict(zip(HELD_OUT, shares, strict=True))
