# Does TIDE's gain come from its mechanism, or from more parameters, more compute or a larger residual stream?
# Each arm is compared with TIDE: dense shows the whole gain, and a control shows the part that it leaves unexplained.
name: tide-controls
base: ../configs/tide/tiny-k8.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: tide
compare:
  - [tide, dense]
  - [tide, bigger-mlp]
  - [tide, one-big-table]
  - [tide, same-compute]
  - [tide, access-only]
  - [tide, capacity-only]
arms:
  tide: {}
  dense: &dense {set: {model.arch.tide.banks: 0}}
  access-only: &access {set: {model.arch.tide.banks: 1, model.arch.tide.tables: input}}   # no new table
  capacity-only: &capacity {set: {model.arch.tide.layers: [0]}}   # every table, read by the first layer only
  one-big-table: &table
    set: {model.arch.tide.banks: 1}
    match: {arm: tide, equal: params, vary: model.arch.tide.bank_dim, multiple_of: 8}
  bigger-mlp: &mlp
    <<: *dense
    match: {arm: tide, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  same-compute: &compute
    <<: *dense
    match: {arm: tide, equal: train_flops, vary: trainer.max_steps}
sizes:
  laptop: {}
  sotu: &sotu   # the State of the Union messages, under the classic recipe
    base: ../configs/tide/sotu-k4.yaml
    model: {recipe: classic, optim: {lr: 8.0e-3, warmup: 0.3}}
    seeds: [0, 1, 2, 3, 4]
    looks: null
    compare: null
    tune: {widen: 0, space: {model.optim.lr: {choices: [4.0e-3, 8.0e-3, 1.6e-2, 3.2e-2]}}}
    arms: &classic-arms
      tide: {}
      dense: *dense
      access-only: *access
      capacity-only: *capacity
      one-big-table: *table
      # The modern recipe normalises the input in every arm, so only the classic sizes need this control.
      normalised-input: &normalised {set: {model.arch.tide.banks: 0, model.arch.embedding_norm: true}}
      bigger-mlp: *mlp
      same-compute: *compute
  sotu-long:   # four of the arms, trained for three times as long
    <<: *sotu
    trainer.max_steps: 960
    arms: {tide: {}, dense: *dense, access-only: *access, normalised-input: *normalised}
  paper:
    trainer: {strategy: fsdp, devices: 8}   # under DDP the largest arms would not fit in 80 GB
    data.micro_batch_size: 2
    base: ../configs/tide/1b-k8.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
    compare: null   # compare every arm with TIDE, including normalised-input
    arms:
      <<: *classic-arms
      same-compute:   # TIDE adds only 0.04% to the FLOPs here, so this arm equals dense and shares its runs
        <<: *dense
        match: {arm: tide, equal: train_flops, vary: model.arch.mlp_hidden, multiple_of: 64}
