# Recurrent GSA2 with 1.30B parameters, in the recipe of arXiv:2610.02816.
# "Ours" marks a value that our sources for the paper do not give.
model:
  recipe: classic
  compile: true
  arch:
    vocab_size: 32_000
    d_model: 2048                   # ours
    n_layers: 18                    # ours
    n_heads: 16                     # ours
    mlp_hidden: 4768                # ours, to reach 1.30B
    mixers: [gsa2]
    gsa2:
      slots: 128
      key_decay_init: fast          # ours, as in flash-linear-attention
  optim:
    lr: 4.0e-4
    min_lr_ratio: 0.1
    warmup: 0.01                    # 1B tokens
    betas: [0.9, 0.95]
    weight_decay: 0.1
data:
  source: hf:HuggingFaceFW/fineweb-edu:sample-350BT   # ours: a sample large enough for the whole run
  max_tokens: 101_000_000_000
  tokenizer: TinyLlama/TinyLlama_v1.1
  seq_len: 4096
  batch_size: 128
  micro_batch_size: 1
trainer:
  max_steps: 190_735                # 100B tokens
  precision: bf16-mixed
  val_check_interval: 250
