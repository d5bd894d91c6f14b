# Pre-trains a model of 1.7B parameters from a bucket. Set the image, the storage and the paths to yours.
name: pretraining
task: language-model
image: registry.example/train:1  # With the extras huggingface and streaming.
storage: s3://bucket/runs
args:
  model: HuggingFaceTB/SmolLM2-1.7B
  pretrained: false
  train:
    web: s3://bucket/web/train/*.jsonl.zst
    code: s3://bucket/code/train/*.parquet
  mixture: {web: 9, code: 1}
  val:
    web: s3://bucket/web/val/*.jsonl.zst
    code: s3://bucket/code/val/*.parquet
  length: 2048
  separate_documents: true
  activation_checkpointing: true
resources: {nodes: 2-8, gpus: 8, cpus: 64, memory: 512Gi}
streaming: {cache_size: 64Gi}
train:
  duration: 100B tokens
  batch_size: 1024
  micro_batch_size: 4
  precision: bf16
  shards: 8  # Each node holds one copy.
  optimizer: {name: adamw, lr: 5e-4, betas: [0.9, 0.95], weight_decay: 0.1}
  schedule: {name: cosine, warmup: 2B tokens}
  clip_grad_norm: 1.0
validation: {every: 1B tokens, max_samples: 2048}
checkpoint: {every: 15 min}
