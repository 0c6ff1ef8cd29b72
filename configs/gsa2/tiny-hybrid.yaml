# The GSA2 hybrid (arXiv:2610.02816) at laptop size, on text that needs no download.
# It keeps the 1.3B model's proportions: as many slots as a head has channels, and a window of half the sequence.
model:
  arch:
    d_model: 64
    n_layers: 2
    n_heads: 2
    mixers: [gsa2, swa]
    window: 64
    gsa2: {slots: 32}
    mamba3: {state_dim: 16, head_dim: 32}   # for Mamba-3 arms; kept small so that matching FLOPs leaves them an MLP
data:
  source: builtin:python
  tokenizer: bpe:1024
  seq_len: 128
  batch_size: 16
  max_eval_bytes: 200_000
trainer:
  max_steps: 250
