# Does GSA2 learn better if its first stage starts out forgetting slowly?
# With `fast`, that stage initially keeps only 8% of its state from one token to the next.
name: gsa2-decay
base: ../configs/gsa2/tiny.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: decay-fast
arms:
  decay: {grid: {model.arch.gsa2.key_decay_init: [fast, slow]}}
sizes:
  laptop: {}
  paper:
    base: ../configs/gsa2/1.3b.yaml
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
