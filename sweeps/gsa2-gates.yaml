# Do decoupled erase and write gates help, or only their extra parameters?
# Those are a third of the mixer's parameters at the laptop size, and nearly half at the paper size.
name: gsa2-gates
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: decoupled
arms:
  decoupled: {}
  key-coupled: &key {set: {model.arch.gsa2.key_gates: coupled}}
  value-coupled: &value {set: {model.arch.gsa2.value_gates: coupled}}
  both-coupled: &both {set: {model.arch.gsa2.key_gates: coupled, model.arch.gsa2.value_gates: coupled}}
  key-coupled-matched:
    <<: *key
    match: &params {arm: decoupled, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  value-coupled-matched: {<<: *value, match: *params}
  both-coupled-matched: {<<: *both, match: *params}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
