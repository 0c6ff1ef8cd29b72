# With equal parameters, does TIDE beat the other ways of telling every layer which token it is at?
name: tide-rivals
base: ../configs/tide/tiny-k8.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
looks: [4, 7, 10]
margin: 0.01
baseline: tide
arms:
  tide: {}
  x0:   # it has no table, so a wider MLP makes up the parameters
    set: {model.arch.tide.banks: 0, model.arch.memories: [x0]}
    match: {arm: tide, equal: params, vary: model.arch.mlp_hidden, multiple_of: 8}
  value-embeddings:
    set: {model.arch.tide.banks: 0, model.arch.memories: [value-embeddings]}
    match: {arm: tide, equal: params, vary: model.arch.memory_options.value_width}
  per-layer:
    set: {model.arch.tide.banks: 0, model.arch.memories: [per-layer]}
    match: {arm: tide, equal: params, vary: model.arch.memory_options.layer_width}
  bigram:
    set: {model.arch.tide.banks: 0, model.arch.memories: [bigram]}
    match: {arm: tide, equal: params, vary: model.arch.memory_options.bigram_rows}
sizes:
  laptop: {}
  125m:
    base: ../configs/125m.yaml
    model.arch.tide.banks: 8
    seeds: [0, 1, 2, 3, 4]
    looks: [3, 5]
    margin: 0.005
