# Does TIDE's gain last as the model and its budget grow, and what is it worth in compute? Each run takes one GPU.
name: tide-ladder-gpu
base: ../configs/125m.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.005
tokens_per_param: 20
baseline: dense
compare: [[tide, dense], [tide, bigger-mlp]]
arms:
  dense: {set: {model.arch.tide.banks: 0}}
  tide: {set: {model.arch.tide.banks: 8}}
  bigger-mlp:
    set: {model.arch.tide.banks: 0}
    match: {arm: tide, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
ladder: [20m, 50m, 125m]
sizes:   # named for the parameters of a dense Transformer of that shape
  20m: {model.arch: {d_model: 256, n_layers: 4, n_heads: 4, mlp_hidden: 688}, data.batch_size: 32}
  50m: {model.arch: {d_model: 448, n_layers: 8, n_heads: 7, mlp_hidden: 1192}, data.batch_size: 64}
  125m: {}
