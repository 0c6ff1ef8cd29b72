# Does the activation between the stages matter, and does that depend on where the queries are scaled?
# The key scale makes the activation's input tiny, where SiLU is nearly linear and softmax nearly uniform.
# The value scale acts only through norm_eps, so expect `both` to be near `key`, and `value` near `none`.
name: gsa2-activation
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tune: {space: {model.optim.lr: {choices: [3.0e-3, 6.0e-3, 1.2e-2, 2.4e-2, 4.8e-2]}}}
baseline: gsa2-silu-both
arms:
  gsa2:
    grid:
      model.arch.gsa2.activation: [silu, softmax]
      model.arch.gsa2.scaling: [both, key, value, none]
  gsa2-identity:
    set: {model.arch.gsa2.activation: identity}
    grid: {model.arch.gsa2.scaling: [both, none]}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    margin: 0.005
    tune: {space: {model.optim.lr: {choices: [1.0e-4, 2.0e-4, 4.0e-4, 8.0e-4, 1.6e-3]}}}
