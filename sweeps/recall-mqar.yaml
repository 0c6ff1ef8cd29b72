# What do GSA2's gates, activation, slots and decay start do to recall? recall-overwrite asks the same of another task.
# Some seeds learn the task within the run and others stay at chance, so look at the seeds and not only the means.
name: recall-mqar
base: ../configs/recall/mqar-gsa2.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [5, 10]   # with fewer seeds, luck in which ones learn could pass for an effect
metric: test/accuracy
direction: maximize
margin: 0.02
baseline: gsa2
arms:
  gsa2: {}
  key-coupled: {set: {model.arch.gsa2.key_gates: coupled}}
  value-coupled: {set: {model.arch.gsa2.value_gates: coupled}}
  both-coupled: &coupled {set: {model.arch.gsa2.key_gates: coupled, model.arch.gsa2.value_gates: coupled}}
  activation: {grid: {model.arch.gsa2.activation: [softmax, identity]}}
  # The default scaling leaves softmax nearly uniform, so this arm separates the activation from the scaling.
  softmax-unscaled: &unscaled {set: {model.arch.gsa2.activation: softmax, model.arch.gsa2.scaling: none}}
  slots: {grid: {model.arch.gsa2.slots: [4, 8, 32]}}
  fast-decay: &fast {set: {model.arch.gsa2.key_decay_init: fast}}
sizes:
  laptop: {}
  key-arms:   # six of the arms, under the classic recipe
    model: {recipe: classic, optim.warmup: 0.1}
    seeds: [0, 1, 2, 3, 4]
    looks: null
    tune: {widen: 0, space: {model.optim.lr: {choices: [1.5e-3, 3.0e-3, 6.0e-3]}}}
    arms:
      gsa2: {}
      both-coupled: *coupled
      activation: {grid: {model.arch.gsa2.activation: [softmax]}}
      softmax-unscaled: *unscaled
      slots: {grid: {model.arch.gsa2.slots: [4]}}
      fast-decay: *fast
  gpu:
    data.seq_len: 256
    data.batch_size: 256
    data.task: {pairs: [4, 8, 16, 32, 64], queries: 64, keys: 1024, values: 1024, examples: 3000}
    trainer.max_steps: 10_000
