# How does each mixer's recall depend on the size of its state? The report plots MQAR accuracy against state_size.
name: recall-state
base: ../configs/recall/mqar-gsa2.yaml
set:
  model.arch.short_conv: true   # for every mixer: it pairs a key with its value, which is half of the task
  trainer.max_steps: 600
seeds: [0, 1, 2, 3, 4]
metric: test/accuracy
direction: maximize
margin: 0.02
baseline: attention
arms:
  attention: {set: {model.arch.mixers: [attention]}}
  window:
    set: {model.arch.mixers: [swa]}
    grid: {model.arch.window: [4, 8, 16]}
  gsa2: {grid: {model.arch.gsa2.slots: [2, 4, 16]}}
  gsa:
    set: {model.arch.mixers: [gsa]}
    grid: {model.arch.gsa2.slots: [2, 4, 16]}
  gdn2:
    set: {model.arch.mixers: [gdn2]}
    grid: {model.arch.gsa2.key_dim: [4, 8, 32]}
  gated-deltanet:
    set:
      model.arch: {mixers: [gdn2], gsa2: {value_gates: coupled, output: silu_gate}, gdn2: {decay: head}}
    grid: {model.arch.gsa2.key_dim: [4, 8, 32]}
sizes:
  laptop: {}
  gpu:
    data.seq_len: 256
    data.batch_size: 256
    data.task: {pairs: [4, 8, 16, 32, 64], queries: 64, keys: 1024, values: 1024, examples: 3000}
    trainer.max_steps: 10_000
