# A Transformer with GPT-2's width and depth on modded-nanogpt's FineWeb shards. That project's target loss is 3.28.
# We have not run it. docs/recipes.md says how to fetch the shards and how to read the result.
model:
  compile: true
  arch:
    vocab_size: 50_304
    d_model: 768
    n_layers: 12
    n_heads: 6
    mlp: relu2
    mlp_hidden: 3072
data:
  source: data/fineweb10B/fineweb_*.bin
  tokenizer: openai-community/gpt2
  max_tokens: 2_700_000_000
  # About the 10,485,760 tokens that the speedrun scores, from the start of the same validation shard.
  max_eval_bytes: 46_500_000
  seq_len: 1024
  batch_size: 512
  micro_batch_size: 16
trainer:
  max_steps: 5100
  precision: bf16-mixed
  val_check_interval: 250
