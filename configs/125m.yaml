# A dense Transformer for one GPU, trained on 20 tokens of FineWeb-Edu per parameter. It is from neither paper.
# Add --model.arch.tide.banks=8 for TIDE, or "--model.arch.mixers=[gsa2]" for GSA2.
model:
  compile: true
  arch:
    vocab_size: 32_000
    d_model: 768
    n_layers: 12
    n_heads: 12
    mlp_hidden: 1728
    window: 1024
    gsa2: {slots: 64}
    mamba3: {state_dim: 64}
data:
  source: hf:HuggingFaceFW/fineweb-edu:sample-100BT
  max_tokens: 2_600_000_000
  tokenizer: TinyLlama/TinyLlama_v1.1
  seq_len: 2048
  batch_size: 128
  micro_batch_size: 2
trainer:
  max_steps: 9600
  precision: bf16-mixed
  val_check_interval: 400
