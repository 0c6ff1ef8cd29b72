# Does the GSA2 hybrid beat a Transformer and the other hybrids with equal parameters? Their MLPs are resized to match.
name: hybrid-params
base: ../configs/gsa2/tiny-hybrid.yaml
set: {model.arch.short_conv: true}   # in every layer, so that no arm wins by its convolution alone
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gsa2
arms:
  gsa2: {}
  transformer:
    set: {model.arch.mixers: [attention]}
    match: &params {arm: gsa2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  gsa: {set: {model.arch.mixers: [gsa, swa]}, match: *params}
  oja: {set: {model.arch.mixers: [oja2, swa], model.arch.gsa2.key_gates: coupled}, match: *params}
  oja2: {set: {model.arch.mixers: [oja2, swa]}, match: *params}
  gdn2: {set: {model.arch.mixers: [gdn2, swa]}, match: *params}
  gated-deltanet:
    set:
      model.arch: {mixers: [gdn2, swa], gsa2: {value_gates: coupled, output: silu_gate}, gdn2: {decay: head}}
    match: *params
  mamba3: {set: {model.arch.mixers: [mamba3, swa], model.arch.mamba3.output_norm: true}, match: *params}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b-hybrid.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
