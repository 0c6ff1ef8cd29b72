# How does TIDE's gain grow with K, the number of banks?
# Each bank adds a table, so these arms differ in parameters. tide-controls.yaml controls for that.
name: tide-banks
base: ../configs/tide/tiny-k8.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: dense
arms:
  dense: {set: {model.arch.tide.banks: 0}}
  tide: {grid: {model.arch.tide.banks: [2, 4, 8, 16, 24]}}
sizes:
  laptop: {}
  paper:
    trainer: {strategy: fsdp, devices: 8}   # under DDP the largest arms would not fit in 80 GB
    data.micro_batch_size: 2
    base: ../configs/tide/1b-k8.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
