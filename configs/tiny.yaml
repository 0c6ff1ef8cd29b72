# A dense Transformer that is small enough for one CPU core, on text that needs no download.
model:
  arch:
    d_model: 64
    n_layers: 2
    n_heads: 2
    window: 32
    gsa2: {slots: 16}
data:
  source: builtin:python
  tokenizer: bpe:1024
  seq_len: 128
  batch_size: 16
  max_eval_bytes: 200_000
trainer:
  max_steps: 250
