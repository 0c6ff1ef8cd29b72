# Does TIDE need its null bank and a router that reads the context, and does a router bias help?
name: tide-router
base: ../configs/tide/tiny-k8.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tune: {space: {model.optim.lr: {choices: [3.0e-3, 6.0e-3, 1.2e-2, 2.4e-2, 4.8e-2]}}}
baseline: tide
arms:
  tide: {}
  no-null: {set: {model.arch.tide.null_bank: false}}
  router: {grid: {model.arch.tide.router: [static, uniform]}}
  bias: {set: {model.arch.tide.router_bias: true}}
sizes:
  laptop: {}
  paper:
    base: ../configs/tide/1b-k8.yaml
    margin: 0.005
    tune: {space: {model.optim.lr: {choices: [5.0e-5, 1.0e-4, 2.0e-4, 4.0e-4, 8.0e-4]}}}
