"""Starting a run from a trained model's weights, with TIDE added or not."""

from collections.abc import Callable

from lit_tidegsa.config.absent import ARCH
from lit_tidegsa.config.layers import LayeredSettings
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.data.leaks import check_overlap
from lit_tidegsa.formats.opening import StoredModel, UntrustedError, open_stored
from lit_tidegsa.nn.decoder import keys_read
from lit_tidegsa.train.seen_text import held_out_overlap, seen_corpora
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError, UserError

SOURCE = "model.start.source"
_FINGERPRINT = "model.start.fingerprint"


def open_source(name: str, parts: tuple[str, ...]) -> StoredModel:
    """Opens a model to start from. It may import only `parts`, which the user's own settings name."""
    try:
        stored = open_stored(name, trusted=parts)
    except UserError as error:
        raise SettingError(SOURCE, error.for_a_config if isinstance(error, UntrustedError) else str(error)) from None
    if stored.packing:
        raise SettingError(SOURCE, f"{name} has packed tables, which cannot be trained; export it without --tables")
    return stored


def on_top_of_source(
    given: LayeredSettings, opened: Callable[[str, tuple[str, ...]], StoredModel] = open_source
) -> LayeredSettings:
    """Puts the architecture, recipe, tokenizer and fingerprint of the settings' source under them as defaults."""
    with given.naming_origins():
        start = RunConfig.from_dict({k: v for k, v in given.values.items() if k.startswith("model.start.")}).model.start
        if start.source is None:
            if start.fingerprint is not None:
                raise SettingError(_FINGERPRINT, f"stands for the weights in {SOURCE}, which is not set")
            return given
        stored = opened(start.source, given.part_names())
        if start.fingerprint not in (None, stored.fingerprint):
            raise SettingError(
                _FINGERPRINT, f"the weights in {start.source} are now {stored.fingerprint}, not {start.fingerprint}"
            )
    arch, trained = stored.arch.resolved().flat(), stored.origin().config
    taken = {ARCH + key: arch[key] for key in keys_read(stored.arch) if key in arch}
    # The modern recipe's learning rate for tables would wreck an embedding that was trained at another scale.
    taken["model.recipe"] = trained.model.recipe if trained else "classic"
    if trained:  # Added banks start by this key, which the config.json of a Llama or a Qwen3 does not hold.
        taken[f"{ARCH}init"] = trained.model.arch.init
    if tokenizer := stored.tokenizer_source() or (trained and not trained.data.task_name and trained.data.tokenizer):
        taken["data.tokenizer"] = tokenizer
    values = taken | given.values | {_FINGERPRINT: stored.fingerprint}
    return LayeredSettings(values, dict.fromkeys(taken, start.source) | given.origins)


def checked_source(config: RunConfig, corpus: Corpus | None = None) -> StoredModel | None:
    """Opens a resolved config's source, and refuses settings or token ids that do not fit its weights."""
    if config.model.start.source is None:
        return None
    stored = open_source(config.model.start.source, config.model.arch.part_names)
    old, new = (arch.without_idle_conv().flat() for arch in (stored.arch.resolved(), config.model.arch))
    for key in sorted(keys_read(stored.arch) - {"init"} - (set() if stored.arch.tide.banks else {"tide.banks"})):
        if old.get(key) != new.get(key):
            problem = f"is {old.get(key)!r} in {stored.name}, not {new.get(key)!r}"
            raise SettingError(ARCH + key, f"{problem}. Leave it out; only TIDE can be added to a trained model")
    if corpus is None:
        return stored
    if (tokenizer := stored.tokenizer()) is None:
        log.warning(f"{stored.name} has no tokenizer, so nothing checks that these ids mean what its own did")
    elif tokenizer.fingerprint != corpus.tokenizer_fingerprint:
        raise SettingError(
            "data.tokenizer",
            f"gives different ids than {stored.name} was trained with. Leave it out; and if that model's is a bpe:N, "
            "start from its `tidegsa export`, which holds the trained tokenizer",
        )
    if (overlap := _overlap(stored, config, corpus)) is not None:
        remedy = "Name text that it has not seen as data.held_out, or keep the data settings that it was trained with"
        check_overlap(overlap, config.data, SOURCE, f"the text that {stored.name} was trained on", lambda: remedy)
    elif not config.data.task_name:
        log.warning(f"the text that {stored.name} was trained on is not available, and may include your held-out text")
    return stored


def source_overlap(config: RunConfig, corpus: Corpus) -> dict[str, float] | None:
    """The share of each held-out split that the run's source was trained on. None without a source, or if unknown."""
    if config.model.start.source is None:
        return None
    return _overlap(open_source(config.model.start.source, config.model.arch.part_names), config, corpus)


def _overlap(stored: StoredModel, config: RunConfig, corpus: Corpus) -> dict[str, float] | None:
    origin = stored.origin()
    if origin.config is not None and (config.data.task_name or origin.config.data.task_name):
        return dict.fromkeys(corpus.overlap, 0.0)  # No task trains on text, or on a held-out example of any task.
    if config.data.task_name:
        return None
    return held_out_overlap(corpus, seen_corpora(origin.config, origin.data_fingerprint))
