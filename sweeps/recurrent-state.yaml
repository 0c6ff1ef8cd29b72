# Does GSA2 beat a Transformer and the other recurrent mixers with equal state, and equal parameters too?
# Full attention's state is set by the sequence length, so the Transformer gets a window. GSA already has GSA2's state
# size, and so does Mamba-3 at the paper size. The one-stage mixers need values twice as wide.
name: recurrent-state
base: ../configs/gsa2/tiny.yaml
set: {model.arch.short_conv: true}   # in every layer, so that no arm wins by its convolution alone
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gsa2
arms:
  gsa2: {}
  windowed-transformer:
    set: {model.arch.mixers: [swa]}
    match:
      - {arm: gsa2, equal: state_size, vary: model.arch.window}
      - &params {arm: gsa2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  gsa:
    set: {model.arch.mixers: [gsa]}
    match: &values
      - {arm: gsa2, equal: state_size, vary: model.arch.gsa2.value_dim, multiple_of: 8}
      - *params
  oja: {set: {model.arch.mixers: [oja2], model.arch.gsa2.key_gates: coupled}, match: *values}
  oja2: {set: {model.arch.mixers: [oja2]}, match: *values}
  gdn2: {set: {model.arch.mixers: [gdn2]}, match: *values}
  gated-deltanet:
    set:
      model.arch: {mixers: [gdn2], gsa2: {value_gates: coupled, output: silu_gate}, gdn2: {decay: head}}
    match: *values
  mamba3:
    set: {model.arch.mixers: [mamba3]}
    match:
      - {arm: gsa2, equal: state_size, vary: model.arch.mamba3.state_dim, multiple_of: 8}
      - *params
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
