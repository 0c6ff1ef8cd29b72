# Does TIDE's gain last from 750M to 3B, and what is it worth in compute? Each size has the paper's 200B tokens.
name: tide-ladder-paper
set: {trainer: {strategy: fsdp, devices: 8}, data.micro_batch_size: 2}   # with DDP, some arms would exceed 80 GB
seeds: [0, 1, 2, 3, 4]
margin: 0.005
baseline: dense
compare: [[tide, dense], [tide, bigger-mlp]]
arms:
  dense: {set: {model.arch.tide.banks: 0}}
  tide: {set: {model.arch.tide.banks: 8}}
  bigger-mlp:
    set: {model.arch.tide.banks: 0}
    match: {arm: tide, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
ladder: [750m, 1b, 3b]
sizes:
  750m: {base: ../configs/tide/750m-k8.yaml}
  1b: {base: ../configs/tide/1b-k8.yaml}
  3b: {base: ../configs/tide/3b-k8.yaml}
