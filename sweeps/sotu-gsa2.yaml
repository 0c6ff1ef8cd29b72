# Do GSA2's pairing of rules and its gates matter?
# The paper's model is rules-oja2-delta2. With as many slots as a head has channels, the four pairings have equal costs.
name: sotu-gsa2
base: ../configs/gsa2/sotu.yaml
set:
  # A small vocabulary leaves more of the compute to the mixer.
  data: {seq_len: 512, batch_size: 4, tokenizer: "bpe:1024", max_tokens: 5_000_000}
  model.optim.lr: 3.2e-2   # Tuning starts around the best learning rate of sotu-tide.
seeds: [0, 1, 2, 3, 4, 5]
looks: [4, 6]
margin: 0.02
baseline: rules-oja2-delta2
compare:
  - [rules-oja2-delta2, gdn2]
  - [rules-oja2-delta2, gated-deltanet]
  - [rules-oja2-delta2, coupled-gates]
keep_checkpoints: first-seed
arms:
  rules: {grid: {model.arch.gsa2.key_rule: [oja2, delta2], model.arch.gsa2.value_rule: [delta2, oja2]}}
  coupled-gates:
    set: {model.arch.gsa2: {key_gates: coupled, value_gates: coupled}}
    match: &params {arm: rules-oja2-delta2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  gdn2:
    set: {model.arch.mixers: [gdn2]}
    match: &both
      - {arm: rules-oja2-delta2, equal: state_size, vary: model.arch.gsa2.value_dim, multiple_of: 8}
      - *params
  gated-deltanet:
    set:
      model.arch: {mixers: [gdn2], gsa2: {value_gates: coupled, output: silu_gate}, gdn2: {decay: head}}
    match: *both
