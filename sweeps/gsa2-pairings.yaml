# Is OJA2 then Delta-2 the best of the four pairings of rules?
# With as many slots as a head has channels, the four have equal parameters. So the matches change nothing unless you
# change the number of slots.
name: gsa2-pairings
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: oja2-delta2
arms:
  oja2-delta2: {}
  delta2-delta2:
    set: {model.arch.gsa2.key_rule: delta2}
    match: &params {arm: oja2-delta2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  oja2-oja2: {set: {model.arch.gsa2.value_rule: oja2}, match: *params}
  delta2-oja2: {set: {model.arch.gsa2.key_rule: delta2, model.arch.gsa2.value_rule: oja2}, match: *params}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
