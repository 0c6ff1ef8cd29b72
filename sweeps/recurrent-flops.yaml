# Does GSA2 beat a Transformer and the other recurrent mixers with equal FLOPs? Their MLPs are resized to match.
name: recurrent-flops
base: ../configs/gsa2/tiny.yaml
set: {model.arch.short_conv: true}   # in every layer, so that no arm wins by its convolution alone
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gsa2
arms:
  gsa2: {}
  transformer:
    set: {model.arch.mixers: [attention]}
    match: &flops {arm: gsa2, equal: flops_per_token, vary: model.arch.mlp_hidden, multiple_of: 8}
  gsa: {set: {model.arch.mixers: [gsa]}, match: *flops}
  oja: {set: {model.arch.mixers: [oja2], model.arch.gsa2.key_gates: coupled}, match: *flops}
  oja2: {set: {model.arch.mixers: [oja2]}, match: *flops}
  gdn2: {set: {model.arch.mixers: [gdn2]}, match: *flops}
  gated-deltanet:
    set:
      model.arch: {mixers: [gdn2], gsa2: {value_gates: coupled, output: silu_gate}, gdn2: {decay: head}}
    match: *flops
  mamba3: {set: {model.arch.mixers: [mamba3]}, match: *flops}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
