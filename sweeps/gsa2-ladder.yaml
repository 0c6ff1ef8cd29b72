# Does GSA2's gain over a Transformer and GDN2 last with scale, and what is it worth in compute? It runs on a laptop.
name: gsa2-ladder
base: ../configs/gsa2/tiny.yaml
set: {model.arch.short_conv: true}   # in every layer, so that no arm wins by its convolution alone
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tokens_per_param: 3
baseline: gsa2
compare: [[gsa2, transformer], [gsa2, gdn2]]
arms:
  gsa2: {set: {model.arch.mixers: [gsa2]}}
  transformer:
    set: {model.arch.mixers: [attention]}
    match: &params {arm: gsa2, equal: params, vary: model.arch.mlp_hidden}
  gdn2: {set: {model.arch.mixers: [gdn2]}, match: *params}
ladder: [s, m, l]
sizes:   # with as many slots as a head has channels
  s: {model.arch: {d_model: 32, gsa2.slots: 16}}
  m: {model.arch: {d_model: 48, gsa2.slots: 24}}
  l: {model.arch: {d_model: 64, gsa2.slots: 32}}
