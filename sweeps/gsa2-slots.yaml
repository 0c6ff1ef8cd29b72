# Do half or twice as many slots do better, with and without equal parameters?
# The paper size has 64, 128 and 256 slots. The laptop size, whose heads are a quarter as wide, has 16, 32 and 64.
name: gsa2-slots
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gsa2
arms:
  gsa2: {}
  half: &half {set: {model.arch.gsa2.slots: 16}}
  double: &double {set: {model.arch.gsa2.slots: 64}}
  half-matched:
    <<: *half
    match: &params {arm: gsa2, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  double-matched: {<<: *double, match: *params}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
    arms:
      gsa2: {}
      half: &paper-half {set: {model.arch.gsa2.slots: 64}}
      double: &paper-double {set: {model.arch.gsa2.slots: 256}}
      half-matched: {<<: *paper-half, match: *params}
      double-matched: {<<: *paper-double, match: *params}
