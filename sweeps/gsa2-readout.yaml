# Does the L2 norm on the second stage's query still matter when norm_eps is negligible?
# The RMSNorm on each head's output cancels that scaling, apart from the effect of norm_eps. Every RMSNorm shares
# norm_eps, so the grid only lowers it: a larger value would also distort the first layer's input.
name: gsa2-readout
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: norm-true-1e-06
compare: [[norm-false-1e-12, norm-true-1e-12], [norm-false-1e-06, norm-true-1e-06]]
arms:
  norm:
    grid:
      model.arch.gsa2.readout_norm: [true, false]
      model.arch.norm_eps: [1.0e-6, 1.0e-9, 1.0e-12]
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
