# Does TIDE's gain last as the model and its budget grow, and what is it worth in compute? It runs on a laptop.
name: tide-ladder
base: ../configs/tide/tiny-k8.yaml
seeds: [0, 1, 2, 3, 4]
margin: 0.01
tokens_per_param: 3
baseline: dense
compare: [[tide, dense], [tide, bigger-mlp]]
arms:
  dense: {set: {model.arch.tide.banks: 0}}
  tide: {set: {model.arch.tide.banks: 8}}
  bigger-mlp:
    set: {model.arch.tide.banks: 0}
    match: {arm: tide, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
ladder: [s, m, l]
sizes:
  s: {model.arch.d_model: 32}
  m: {model.arch.d_model: 48}
  l: {model.arch.d_model: 64}
