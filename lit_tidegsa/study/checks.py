"""What a sweep does before any training, so that a mistake in any arm stops it at once."""

from lit_tidegsa.data.batches import check_supply
from lit_tidegsa.data.cache import corpus_key, prepare
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.errors import SettingError, UserError
from lit_tidegsa.study.jobs import Job, data_tag
from lit_tidegsa.study.plan import Plan


def prepare_data(plan: Plan) -> dict[str, dict[str, object]]:
    """What `jobs.noted_data` reads back, by tag."""
    notes, checked = {}, set()
    corpora: dict[str, Corpus] = {}
    for arm in plan.distinct_arms:
        config, data, tag = arm.config, arm.config.data, data_tag(arm.config.data)
        try:
            if tag not in corpora:
                corpora[tag] = new = prepare(data)
                notes[tag] = {
                    "fingerprint": new.fingerprint,
                    "vocab_size": new.vocab_size,
                    "corpus_key": corpus_key(data),
                }
            corpus = corpora[tag]
            config.resolved(corpus.vocab_size)
            if (supply := (tag, data.seq_len, config.tokens)) not in checked:
                check_supply(corpus, data, config.trainer.max_steps)
                checked.add(supply)
        except SettingError as error:
            raise UserError(f"{plan.study.path}, arm {arm.name}: {error}") from None
    return notes


def check_objects(plan: Plan) -> None:
    """Only Lightning can check the classes that a config names, so it is imported only if there are any."""
    for arm in plan.distinct_arms:
        if arm.config.trainer.names_classes:
            from lit_tidegsa.train.lightning_cli import Cli

            try:
                Cli("fit", arm.config, [])
            except UserError as error:
                raise UserError(f"{plan.study.path}, arm {arm.name}: {error}") from None


def check_data_unchanged(job: Job, fingerprint: str | None) -> None:
    """One run's mistake fails that run alone, but new data would fail every run that is left."""
    if prepare(job.arm.config.data).fingerprint != fingerprint:
        raise UserError(f"{job.name}: its data changed after the sweep began; start the sweep again")
