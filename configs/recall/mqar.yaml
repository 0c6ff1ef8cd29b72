# A Transformer on MQAR, at laptop size. It gets nearly every answer right, which shows that the task can be learnt.
model:
  arch: {d_model: 64, n_layers: 2, n_heads: 2, mlp_hidden: 64}
data:
  source: task:mqar
  seq_len: 24
  batch_size: 32
  task:
    pairs: [2, 4, 8]   # the easy examples help the model to get above chance
    queries: 8
    keys: 16           # more keys and values need a longer run
    values: 16
    examples: 600
trainer:
  max_steps: 600
