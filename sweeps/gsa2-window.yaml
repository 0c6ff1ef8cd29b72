# Does the window explain why the paper's hybrid has a worse WikiText perplexity than its recurrent model?
# Arms are named for the window's share of the sequence. The metric is loss on the source's test split, not on WikiText.
name: gsa2-window
base: ../configs/gsa2/tiny-hybrid.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: half
arms: &arms
  half: {}
  eighth: {set: {model.arch.window: 16}}
  quarter: {set: {model.arch.window: 32}}
  whole: {set: {model.arch.mixers: [gsa2, attention]}}
  half-conv:   # a convolution in every layer, as in the recurrent model; the hybrid's attention layers have none
    set: {model.arch.short_conv: true}
  recurrent:
    set: {model.arch.mixers: [gsa2]}
    match: {arm: half-conv, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b-hybrid.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
    arms:
      <<: *arms
      eighth: {set: {model.arch.window: 512}}
      quarter: {set: {model.arch.window: 1024}}
