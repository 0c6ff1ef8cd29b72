# Does stage 1 learn better if it starts out forgetting slowly? With `fast` it keeps 8% of its state a token.
name: gsa2-decay
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tune: {space: {model.optim.lr: {choices: [3.0e-3, 6.0e-3, 1.2e-2, 2.4e-2, 4.8e-2]}}}
baseline: decay-fast
arms:
  decay: {grid: {model.arch.gsa2.key_decay_init: [fast, slow]}}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    margin: 0.005
    tune: {space: {model.optim.lr: {choices: [1.0e-4, 2.0e-4, 4.0e-4, 8.0e-4, 1.6e-3]}}}
