name: sotu-gsa2
base: ../configs/gsa2/sotu.yaml
set:
  data:
    seq_len: 512
    batch_size: 4
    tokenizer: bpe:1024
    max_tokens: 5000000
  model.optim.lr: 0.032
seeds:
- 0
- 1
- 2
- 3
- 4
- 5
looks:
- 4
- 6
margin: 0.02
baseline: rules-oja2-delta2
compare:
- - rules-oja2-delta2
  - gdn2
- - rules-oja2-delta2
  - gated-deltanet
- - rules-oja2-delta2
  - coupled-gates
keep_checkpoints: first-seed
arms:
  rules:
    grid:
      model.arch.gsa2.key_rule:
      - oja2
      - delta2
      model.arch.gsa2.value_rule:
      - delta2
      - oja2
  coupled-gates:
    set:
      model.arch.gsa2:
        key_gates: coupled
        value_gates: coupled
    match:
      arm: rules-oja2-delta2
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
  gdn2:
    set:
      model.arch.mixers:
      - gdn2
    match:
    - arm: rules-oja2-delta2
      equal: state_size
      vary: model.arch.gsa2.value_dim
      multiple_of: 8
    - arm: rules-oja2-delta2
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
  gated-deltanet:
    set:
      model.arch:
        mixers:
        - gdn2
        gsa2:
          value_gates: coupled
          output: silu_gate
        gdn2:
          decay: head
    match:
    - arm: rules-oja2-delta2
      equal: state_size
      vary: model.arch.gsa2.value_dim
      multiple_of: 8
    - arm: rules-oja2-delta2
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
