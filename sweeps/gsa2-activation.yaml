# Does the activation between the stages matter, and does that depend on where the queries are scaled?
# Scaling in the key stage makes the activation's input tiny, so SiLU is nearly linear and softmax nearly uniform.
# Scaling in the value stage acts only through norm_eps, so expect `both` to be near `key`, and `value` near `none`.
name: gsa2-activation
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: gsa2-silu-both
compare: []   # test only the grid's main effects and interactions
arms:
  gsa2:
    grid:
      model.arch.gsa2.activation: [silu, softmax, identity]
      model.arch.gsa2.scaling: [both, key, value, none]
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
