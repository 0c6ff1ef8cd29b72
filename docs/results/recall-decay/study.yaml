name: recall-decay
base: ../configs/recall/mqar-gsa2.yaml
set:
  trainer.max_steps: 200
seeds:
- 0
- 1
- 2
- 3
- 4
- 5
- 6
- 7
- 8
- 9
looks:
- 5
- 10
metric: test/accuracy
direction: maximize
baseline: gsa2-slow-true
compare:
- - gsa2-slow-true
  - gsa2-fast-true
- - gsa2-slow-true
  - gsa2-slow-false
keep_checkpoints: first-seed
arms:
  gsa2:
    grid:
      model.arch.gsa2.key_decay_init:
      - fast
      - slow
      model.arch.short_conv:
      - false
      - true
