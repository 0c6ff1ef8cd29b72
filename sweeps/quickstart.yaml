# TIDE gives every layer a memory of the current token. Would the same parameters do more as a table of token pairs?
# Each arm is tuned, and then runs three seeds, or five if those leave it undecided. It takes minutes on two cores.
name: quickstart
base: ../configs/tiny.yaml
set: {trainer.max_steps: 150, trainer.limit_val_batches: 12}
seeds: [0, 1, 2, 3, 4]
looks: [3, 5]
baseline: dense
compare: [[bigram, tide], [bigram, dense]]
arms:
  dense: {}
  tide:
    set: {model.arch.tide.banks: 4}
  bigram:
    set: {model.arch.memories: [bigram]}
    match: {arm: tide, equal: params, vary: model.arch.memory_options.bigram_rows}
