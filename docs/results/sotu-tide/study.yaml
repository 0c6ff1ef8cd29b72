name: sotu-tide
base: ../configs/tide/sotu-k4.yaml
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
- 4
- 7
- 10
margin: 0.02
baseline: banks-0-modern
compare:
- - banks-4-modern
  - banks-0-modern
- - banks-4-classic
  - banks-0-classic
- - banks-0-modern
  - banks-4-classic
- - banks-4-modern
  - bigger-mlp
- - banks-4-modern
  - first-layer-only
- - banks-4-modern
  - x0
- - banks-4-modern
  - value-embeddings
- - banks-4-modern
  - per-layer
- - banks-4-modern
  - bigram
tune:
  space:
    model.optim.lr:
      choices:
      - 0.008
      - 0.016
      - 0.032
keep_checkpoints: first-seed
arms:
  banks:
    grid:
      model.arch.tide.banks:
      - 0
      - 4
      model.recipe:
      - classic
      - modern
  first-layer-only:
    set:
      model.arch.tide.layers:
      - 0
  bigger-mlp:
    set:
      model.arch.tide.banks: 0
    match:
      arm: banks-4-modern
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
  x0:
    set:
      model.arch.tide.banks: 0
      model.arch.memories:
      - x0
    match:
      arm: banks-4-modern
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
  value-embeddings:
    set:
      model.arch.tide.banks: 0
      model.arch.memories:
      - value-embeddings
    match:
      arm: banks-4-modern
      equal: params
      vary: model.arch.memory_options.value_width
  per-layer:
    set:
      model.arch.tide.banks: 0
      model.arch.memories:
      - per-layer
    match:
      arm: banks-4-modern
      equal: params
      vary: model.arch.memory_options.layer_width
  bigram:
    set:
      model.arch.tide.banks: 0
      model.arch.memories:
      - bigram
    match:
      arm: banks-4-modern
      equal: params
      vary: model.arch.memory_options.bigram_rows
