name: sotu-gsa2-confirm
base: ../configs/gsa2/sotu.yaml
set:
  data:
    seq_len: 512
    batch_size: 4
    tokenizer: bpe:1024
    max_tokens: 5000000
  model.optim.lr: 0.032
seeds:
- 10
- 11
- 12
- 13
- 14
- 15
- 16
- 17
- 18
- 19
- 20
- 21
margin: 0.02
baseline: gsa2
compare:
- - gsa2
  - coupled-gates
- - gsa2
  - both-delta2
keep_checkpoints: first-seed
arms:
  gsa2: {}
  coupled-gates:
    set:
      model.arch.gsa2:
        key_gates: coupled
        value_gates: coupled
    match:
      arm: gsa2
      equal: params
      vary: model.arch.mlp_hidden
      multiple_of: 8
  both-delta2:
    set:
      model.arch.gsa2.key_rule: delta2
