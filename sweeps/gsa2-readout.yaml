# Does the L2 norm on stage 2's query matter once norm_eps is too small to?
# The head norm cancels that norm's factor, except through norm_eps. Every RMSNorm shares norm_eps, so the grid only
# lowers it: a larger value would also distort the first layer's input.
name: gsa2-readout
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tune: {space: {model.optim.lr: {choices: [3.0e-3, 6.0e-3, 1.2e-2, 2.4e-2, 4.8e-2]}}}
baseline: norm-true-1e-06
arms:
  norm:
    grid:
      model.arch.gsa2.readout_norm: [true, false]
      model.arch.norm_eps: [1.0e-6, 1.0e-9, 1.0e-12]
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    margin: 0.005
    tune: {space: {model.optim.lr: {choices: [1.0e-4, 2.0e-4, 4.0e-4, 8.0e-4, 1.6e-3]}}}
