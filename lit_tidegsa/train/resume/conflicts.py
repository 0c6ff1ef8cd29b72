"""Compares a command's settings with its checkpoint's. Each difference is applied or refused by name."""

from typing import Any

from lit_tidegsa.config.absent import ARCH
from lit_tidegsa.config.identity import deciding_settings, unread_keys
from lit_tidegsa.config.layers import LayeredSettings
from lit_tidegsa.config.run import OBJECT_SETTINGS, PLACEMENT_KEYS, RunConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.data.leaks import check_overlap
from lit_tidegsa.formats.checkpoint import Checkpoint
from lit_tidegsa.formats.opening import UntrustedError, require_trust
from lit_tidegsa.train.seen_text import held_out_overlap, seen_corpora
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.redaction import redacted

_CHOSEN_AFRESH = ("trainer.", "mlflow.run_name")
"""The placement keys that a checkpoint does not pass on. The others, such as `model.compile`, are kept."""
_FIXED_BY_WEIGHTS = (ARCH, "model.recipe", "model.start.")
_FIXED_BY_TRAINING = (
    "seed_everything",
    *_FIXED_BY_WEIGHTS,
    "model.optim.",
    "model.probe_gradients",
    "data.",
    "trainer.precision",
    "trainer.gradient",
)


def on_top_of(checkpoint: Checkpoint, given: LayeredSettings, training: bool) -> LayeredSettings:
    """Puts the checkpoint's settings under those given. A checkpoint never chooses devices or code to import."""
    try:
        require_trust(str(checkpoint.path), checkpoint.config.model.imported_parts, given.part_names())
    except UntrustedError as error:
        raise UserError(error.for_a_config) from None
    left_out = {key for key in PLACEMENT_KEYS if key.startswith(_CHOSEN_AFRESH)} | set(OBJECT_SETTINGS)
    if not training:
        left_out |= {"trainer.limit_val_batches", "trainer.limit_test_batches"}
    kept = {key: value for key, value in checkpoint.config.flat().items() if key not in left_out}
    return LayeredSettings(kept | given.values, dict.fromkeys(kept, str(checkpoint.path)) | given.origins)


def changes(checkpoint: Checkpoint, config: RunConfig) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that differs."""
    old, new = (redacted(deciding_settings(one)) for one in (checkpoint.config, config))  # A checkpoint has no secrets.
    pairs = {key: (old.get(key, "unset"), new.get(key, "unset")) for key in old | new}  # A null option is a value.
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def check_settings(checkpoint: Checkpoint, config: RunConfig, training: bool, data_seed: int | None = None) -> None:
    fixed = _FIXED_BY_TRAINING if training else _FIXED_BY_WEIGHTS
    changed = changes(checkpoint, config)
    unread = unread_keys(changed, checkpoint.config, config)
    conflicts = [
        f"{key} is {old!r} in the checkpoint, not {new!r}"
        for key, (old, new) in changed.items()
        if key.startswith(fixed) and key not in unread
    ]
    data_seed = config.seed_everything if data_seed is None else data_seed
    if training and data_seed != checkpoint.data_seed and "seed_everything" not in changed:
        conflicts.append(f"the seed of its TextData is {checkpoint.data_seed} in the checkpoint, not {data_seed}")
    if conflicts:
        raise UserError(
            f"{checkpoint.path}: {'; '.join(conflicts)}. Leave out what differs to take the checkpoint's value, "
            "or start a new run without --ckpt_path"
        )
    if training and config.trainer.max_steps < checkpoint.step:
        raise UserError(
            f"{checkpoint.path}: is at step {checkpoint.step}, past trainer.max_steps = {config.trainer.max_steps}"
        )


def check_data(checkpoint: Checkpoint, config: RunConfig, corpus: Corpus, training: bool) -> None:
    was = checkpoint.config.data
    if corpus.fingerprint == checkpoint.data_fingerprint:
        return
    if was.task_name or config.data.task_name:
        _check_task(checkpoint, config, corpus, training)
        return
    if training:
        raise UserError(
            f"{checkpoint.path}: was trained on other tokens (fingerprint {checkpoint.data_fingerprint}, from "
            f"data.source {was.source} and data.tokenizer {was.tokenizer}) than these ({corpus.fingerprint}). "
            "Restore the data, or start a new run without --ckpt_path"
        )
    if corpus.tokenizer_fingerprint != checkpoint.tokenizer_fingerprint:
        raise UserError(
            f"{checkpoint.path}: was trained with another tokenizer, so the ids would mean other text. "
            "Set data.tokenizer to the one it used; a trained one is the tokenizer.json among its run's artifacts"
        )
    _check_unseen(checkpoint, config, corpus)


def _check_unseen(checkpoint: Checkpoint, config: RunConfig, corpus: Corpus) -> None:
    """Refuses to score other held-out text than the run's own, if the model was trained on it."""
    was = checkpoint.config.data
    for key in ("max_eval_bytes", "text_unit", "max_tokens"):
        if (
            config.data.source == was.source
            and not config.data.held_out
            and getattr(config.data, key) != getattr(was, key)
        ):
            raise UserError(
                f"{checkpoint.path}: data.{key} was {getattr(was, key)!r} in training. Another value splits "
                f"{was.source} anew, so that text the model trained on could be scored as held out; leave it as it was"
            )
    seen = seen_corpora(checkpoint.config, checkpoint.data_fingerprint)
    if (overlap := held_out_overlap(corpus, seen)) is not None:
        key = "data.held_out" if config.data.held_out else "data.source"
        training = f"the text that {checkpoint.path} was trained on"
        check_overlap(overlap, config.data, key, training, lambda: "Score it on text that it has not seen")
        return
    if config.data.source == was.source and config.data.held_out == was.held_out and not config.data.allow_overlap:
        raise UserError(
            f"{checkpoint.path}: {was.source} has changed since the model was trained on it, and its old tokens are no "
            "longer in the cache, so text that the model trained on may now be held out. Restore the data, or set "
            "data.allow_overlap to true to score it all the same"
        )
    log.warning(f"the text that {checkpoint.path} was trained on is not available, and may include this held-out text")


def _check_task(checkpoint: Checkpoint, config: RunConfig, corpus: Corpus, training: bool) -> None:
    """Any task with the same ids may be scored, since no setting moves a held-out example into training."""
    if not training and corpus.tokenizer_fingerprint == checkpoint.tokenizer_fingerprint:
        return
    old, new = checkpoint.config.data.flat(), config.data.flat()
    differences = [
        f"data.{key} is {old[key]!r} in the checkpoint, not {new[key]!r}" for key in old if old[key] != new[key]
    ]
    harm = "it was trained on other examples" if training else "its ids would mean something else"
    raise UserError(
        f"{checkpoint.path}: {'; '.join(differences) or 'this release draws the task differently'}, so {harm}. "
        "Leave out what differs to take the checkpoint's value, or start a new run without --ckpt_path"
    )
