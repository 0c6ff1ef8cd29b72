# GSA2 (arXiv:2610.02816) at laptop size, on text that needs no download.
# It keeps the 1.3B model's proportions: as many slots as a head has channels.
model:
  arch:
    d_model: 64
    n_layers: 2
    n_heads: 2
    mixers: [gsa2]
    embedding_norm: true   # without it, a gated-memory mixer spends most of so short a run at the unigram loss
    gsa2: {slots: 32}
    mamba3: {state_dim: 16, head_dim: 32}   # for studies; a larger state would take all of a FLOP-matched MLP
  optim: {lr: 6.0e-3, warmup: 0.3}   # with a short warm-up, some seeds of so short a run stall
data:
  source: builtin:python
  tokenizer: bpe:1024
  seq_len: 128
  batch_size: 16
  max_eval_bytes: 200_000
trainer:
  max_steps: 250
