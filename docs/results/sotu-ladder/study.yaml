name: sotu-ladder
base: ../configs/tide/sotu-k4.yaml
set:
  model.optim.lr: 0.032
seeds:
- 10
- 11
- 12
margin: 0.02
baseline: dense
compare:
- - tide
  - dense
- - bigram
  - dense
- - tide
  - bigram
keep_checkpoints: first-seed
arms:
  dense:
    set:
      model.arch.tide.banks: 0
  tide: {}
  bigram:
    set:
      model.arch.tide.banks: 0
      model.arch.memories:
      - bigram
    match:
      arm: tide
      equal: params
      vary: model.arch.memory_options.bigram_rows
ladder:
- s
- m
- l
sizes:
  s:
    model.arch.d_model: 32
    trainer.max_steps: 160
  m:
    model.arch.d_model: 64
    trainer.max_steps: 320
  l:
    model.arch.d_model: 96
    trainer.max_steps: 480
