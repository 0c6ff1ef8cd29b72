"""What a study trained, in words: the baseline's data, model, recipe and budget, and how each arm differs from it."""

from lit_tidegsa.study.report.notation import counted, setting, short_key
from lit_tidegsa.study.results import Results
from lit_tidegsa.util.console import printable
from lit_tidegsa.util.redaction import redacted
from lit_tidegsa.util.units import brief


def facts(results: Results) -> dict[str, str]:
    """Returns a phrase for each aspect of the baseline's runs."""
    baseline = results.arms[results.plan.baseline]
    arm = baseline.arm
    config = arm.config.tuned(baseline.best.tuned) if baseline.best else arm.config
    data, arch, optim = config.data, config.model.arch, config.model.optim
    start = f", from {config.model.start.source}" if config.model.start.source else ""
    rate = "tuned learning rate" if results.tunes_the_rate else f"learning rate {optim.lr:g}"
    found = {
        "data": data.source,
        "tokenizer": f"{'none' if data.task_name else data.tokenizer} ({arch.vocab_size:,} ids)",
        "shape": f"{counted(arch.n_layers, 'layer')} of {'+'.join(arch.mixers)}, width {arch.d_model}, "
        f"{brief(arm.costs['params'])} params{start}",
        "recipe": f"{config.model.recipe} ({optim.name}, {optim.schedule}, {rate})",
        "budget": f"{config.trainer.max_steps:,} steps of {data.batch_size}×{data.seq_len}, {brief(config.tokens)} "
        f"tokens ({config.tokens / arm.costs['params']:.3g} per param)",
    }
    return {name: printable(redacted(text)) for name, text in found.items()}


def difference(results: Results, name: str) -> str:
    """Returns the settings, stated or matched, in which an arm differs from the baseline."""
    arm, baseline = results.plan.arms[name], results.plan.arms[results.plan.baseline]
    if name == baseline.name:
        return "baseline"
    ours, theirs = (redacted(one.config.flat()) for one in (arm, baseline))
    keys = [
        key for key in ours | theirs if key in arm.own_keys | baseline.own_keys and ours.get(key) != theirs.get(key)
    ]
    return ", ".join(f"{short_key(key)}={setting(ours.get(key))}" for key in keys) or "nothing"
