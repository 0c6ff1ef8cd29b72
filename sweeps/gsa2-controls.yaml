# Does GSA2's pairing of rules matter once parameters and state are equal?
# The paper's pairing, oja2-delta2, is compared with GDN2 and with the other pairings.
name: gsa2-controls
base: ../configs/gsa2/tiny.yaml
set: {model.arch.gsa2.key_decay_init: slow}
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gdn2-state
compare:
  - [oja2-delta2, gdn2-state]
  - [oja2-delta2, gdn2-params]
  - [oja2-delta2, delta2-delta2]
  - [oja2-delta2, oja2-oja2]
  - [oja2-delta2, delta2-oja2]
  - [oja2-delta2, fast-decay]
arms:
  oja2-delta2: {}
  delta2-delta2:
    set: {model.arch.gsa2.key_rule: delta2}
    match: &params {arm: oja2-delta2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  oja2-oja2: {set: {model.arch.gsa2.value_rule: oja2}, match: *params}
  delta2-oja2: {set: {model.arch.gsa2.key_rule: delta2, model.arch.gsa2.value_rule: oja2}, match: *params}
  fast-decay: {set: {model.arch.gsa2.key_decay_init: fast}, match: *params}   # flash-linear-attention's init
  gdn2-params: {set: {model.arch.mixers: [gdn2]}, match: *params}
  gdn2-state:
    set: {model.arch.mixers: [gdn2]}
    match:
      - {arm: oja2-delta2, equal: state_size, vary: model.arch.gsa2.value_dim, multiple_of: 8}
      - *params
sizes:
  laptop: {}
  sotu:   # the State of the Union messages, under the classic recipe
    base: ../configs/gsa2/sotu.yaml
    model: {recipe: classic, arch.embedding_norm: true, optim: {lr: 1.6e-2, warmup: 0.3}}
    seeds: [0, 1, 2, 3, 4]
    looks: null
    compare: null
    tune: {widen: 0, space: {model.optim.lr: {choices: [4.0e-3, 8.0e-3, 1.6e-2, 3.2e-2]}}}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
