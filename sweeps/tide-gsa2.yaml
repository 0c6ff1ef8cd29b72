# Do TIDE and GSA2 together beat either alone? Neither paper tried the pair.
name: tide-gsa2
base: ../configs/gsa2/tiny.yaml
set: {model.arch.short_conv: true}   # attention gets GSA2's convolution too
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: both
compare:
  - [both, gsa2-bigger-mlp]
  - [both, tide]
  - [both, gsa2]
  - [both, gsa2-normalised-input]
  - [gsa2, neither]
arms:
  both: {set: {model.arch.tide.banks: 8}}
  gsa2: {}
  tide:
    set: {model.arch.mixers: [attention], model.arch.tide.banks: 8}
    match: &params {arm: both, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  neither:
    set: {model.arch.mixers: [attention]}
    match: {arm: gsa2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  gsa2-bigger-mlp: {match: *params}
  gsa2-normalised-input: {set: {model.arch.embedding_norm: true}}   # the same as gsa2 at the laptop size
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
