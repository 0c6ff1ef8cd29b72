# TIDE's 750M model with 8 banks, in the recipe of arXiv:2605.06216. Set tide.banks to 0 for its baseline.
# "Ours" marks a value that our sources for the paper do not give. The shape is ours:
# Llama 3.2 1B cut to 8 layers, which leaves 749M parameters outside the input embedding and the banks.
model:
  recipe: classic
  compile: true
  arch:
    vocab_size: 128_256
    d_model: 2048
    n_layers: 8
    n_heads: 32
    n_kv_heads: 8
    mlp_hidden: 8192
    rope_theta: 500_000
    norm_eps: 1.0e-5
    tie_embeddings: false           # ours; Llama 3.2 ties them
    tide: {banks: 8}
  optim:                            # from a summary of the paper, not checked against the paper itself
    lr: 1.0e-4
    min_lr_ratio: 0.1
    warmup: 0.05243                 # 10,000 steps
    betas: [0.9, 0.95]
    weight_decay: 0.1
    z_loss: 1.0e-6
data:
  source: hf:mlfoundations/dclm-baseline-1.0
  max_tokens: 202_000_000_000
  tokenizer: meta-llama/Llama-3.1-8B   # gated: accept its licence and log in to the hub first
  seq_len: 2048
  batch_size: 512                   # ours
  micro_batch_size: 1
trainer:
  max_steps: 190_735                # 200B tokens, where the paper compares its models
  precision: bf16-mixed             # ours
  val_check_interval: 500
