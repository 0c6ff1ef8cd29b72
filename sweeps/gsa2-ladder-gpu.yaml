# Does GSA2's gain over a Transformer and GDN2 last with scale, and what is it worth in compute? Each run takes one GPU.
name: gsa2-ladder-gpu
base: ../configs/125m.yaml
set:
  model.arch.short_conv: true      # in every layer, so that no arm wins by its convolution alone
  data.max_tokens: 3_400_000_000   # one value for every size, so that they share their test text
seeds: [0, 1, 2, 3, 4]
margin: 0.005
tokens_per_param: 20
baseline: gsa2
compare: [[gsa2, transformer], [gsa2, gdn2]]
arms:
  gsa2: {set: {model.arch.mixers: [gsa2]}}
  transformer:
    set: {model.arch.mixers: [attention]}
    match: &params {arm: gsa2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  gdn2: {set: {model.arch.mixers: [gdn2]}, match: *params}
ladder: [20m, 50m, 125m]
sizes:   # named for the parameters of a dense Transformer of that shape
  20m: {model.arch: {d_model: 256, n_layers: 4, n_heads: 4, mlp_hidden: 688}, data.batch_size: 32}
  50m: {model.arch: {d_model: 448, n_layers: 8, n_heads: 7, mlp_hidden: 1192}, data.batch_size: 64}
  125m: {}
