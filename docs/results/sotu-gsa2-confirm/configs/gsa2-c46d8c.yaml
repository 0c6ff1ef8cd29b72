seed_everything: 0
model:
  recipe: modern
  backend: auto
  checkpoint_activations: false
  compile: false
  tf32: true
  probe_gradients: false
  arch:
    vocab_size: 1024
    d_model: 64
    n_layers: 2
    n_heads: 2
    n_kv_heads: 2
    head_dim: 32
    mlp_hidden: 168
    mlp: swiglu
    memories: []
    mixers:
    - gsa2
    short_conv: null
    window: 2048
    positions: rope
    rope_theta: 10000.0
    tie_embeddings: false
    init: fan_in
    embedding_norm: true
    qk_norm: true
    norm_eps: 1.0e-06
    rope_scaling:
      factor: 1.0
      context: 8192
      low_freq_factor: 1.0
      high_freq_factor: 4.0
    tide:
      banks: 0
      bank_dim: 64
      null_bank: true
      router: context
      router_bias: false
      tables: own
      layers:
      - 0
      - 1
    gsa2:
      slots: 32
      key_dim: 32
      value_dim: 32
      code_rank: 32
      key_rule: oja2
      value_rule: delta2
      key_gates: decoupled
      value_gates: decoupled
      activation: silu
      scaling: both
      readout_norm: true
      key_decay_init: slow
      output: sigmoid_gate
    gdn2:
      decay: channel
      erase: true
      negative_eigenvalues: false
    mamba3:
      state_dim: 128
      head_dim: 64
      expand: 2
      rank: 4
      output_norm: false
    mixer_options: {}
    mlp_options: {}
    memory_options: {}
  optim:
    name: muon
    matrices_only: false
    schedule: wsd
    lr: 0.016
    matrix_lr_ratio: 1.0
    fan_in_limit: 4.0
    table_lr_ratio: 20.0
    betas:
    - 0.6
    - 0.99
    eps: 1.0e-08
    weight_decay: 0.1
    table_weight_decay: 0.0
    warmup: 0.03
    cooldown: 0.5
    min_lr_ratio: 0.0
    z_loss: 0.0
    table_rows: all
    options: {}
    schedule_options: {}
  start:
    source: null
    fingerprint: null
    bank_gain: 0.0
data:
  source: mlruns/sotu/sotu/data/speeches
  tokenizer: bpe:1024
  seq_len: 512
  batch_size: 4
  micro_batch_size: null
  text_column: text
  text_unit: file
  max_tokens: 5000000
  max_eval_bytes: 400000
  held_out: null
  allow_overlap: false
  file_format: null
  token_type: null
  task:
    pairs: 8
    queries: null
    writes: 3
    keys: 64
    values: 64
    noise: 32
    examples: 1000
trainer:
  max_steps: 320
  accelerator: auto
  devices: auto
  num_nodes: 1
  strategy: auto
  precision: 32-true
  gradient_clip_val: 1.0
  gradient_clip_algorithm: norm
  val_check_interval: 1.0
  limit_val_batches: null
  limit_test_batches: null
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  min_steps: null
  max_time: null
  fast_dev_run: false
  deterministic: null
  benchmark: null
  detect_anomaly: false
  inference_mode: true
  enable_checkpointing: true
  enable_progress_bar: true
  enable_model_summary: false
  default_root_dir: null
  logger: null
  callbacks: null
  plugins: null
  profiler: null
mlflow:
  experiment: sotu-gsa2-confirm
  run_name: null
