name: recall-mixers
base: ../configs/recall/mqar-gsa2.yaml
set:
  model.arch.gsa2.slots: 8
  data:
    seq_len: 80
    batch_size: 12
  data.task:
    pairs:
    - 2
    - 4
    - 8
    - 16
    - 32
    queries: 16
    keys: 32
    values: 32
    examples: 500
seeds:
- 0
- 1
- 2
- 3
- 4
- 5
- 6
looks:
- 5
- 7
metric: test/accuracy
direction: maximize
baseline: gdn2-true
compare:
- - gdn2-true
  - gsa2-true
- - gdn2-true
  - mamba3-true
- - gdn2-true
  - gdn2-false
- - gsa2-true
  - gsa2-false
- - mamba3-true
  - mamba3-false
keep_checkpoints: first-seed
arms:
  gsa2:
    grid:
      model.arch.short_conv:
      - false
      - true
  gdn2:
    set:
      model.arch.mixers:
      - gdn2
      model.arch.gsa2.key_dim: 16
    grid:
      model.arch.short_conv:
      - false
      - true
  mamba3:
    set:
      model.arch.mixers:
      - mamba3
      model.arch.mamba3.state_dim: 8
    grid:
      model.arch.short_conv:
      - false
      - true
