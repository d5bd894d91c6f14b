# One model over image and video datasets. Set the image, the storage and the paths to yours.
name: image-text
task: multitask
image: registry.example/train:1
storage: s3://bucket/runs
args:
  train:
    web: {kind: pretrain, manifest: /data/web/train.jsonl, weight: 4}
    captions: {kind: caption, manifest: /data/captions/train.jsonl, weight: 2}
    questions: {kind: qa, manifest: /data/questions/train.jsonl, weight: 2}
    clips: {kind: retrieval, manifest: /data/clips/train.jsonl, batch_size: 1024, micro_batch_size: 32}
  val:
    captions: {kind: caption, manifest: /data/captions/val.jsonl}
    questions: {kind: qa, manifest: /data/questions/val.jsonl}
    clips: {kind: retrieval, manifest: /data/clips/val.jsonl}
  check_files: false
  negatives: batch
  frames: 4
  width: 768
  depth: 12
  text_depth: 6
  heads: 12
  dropout: 0.1
  # From: launcher export examples/masked-autoencoder-cluster.yaml -o /data/mae-vit-b.safetensors
  backbone_weights: /data/mae-vit-b.safetensors
resources: {nodes: 2-4, gpus: 8, cpus: 96, memory: 512Gi}
train:
  duration: 100000 steps
  batch_size: 2048
  micro_batch_size: 64
  loader_workers: 10
  optimizer:
    name: adamw
    lr: 3e-4
    betas: [0.9, 0.98]
    weight_decay: 0.05
    groups: [{match: "backbone.*", lr: 3e-5}]
  schedule: {name: linear, warmup: 5000 steps}
  clip_grad_norm: 2.0
validation:
  every: 2500 steps
  batch_size: 32
  best:
    - {metric: captions/cider, mode: max}
    - {metric: questions/exact_match, mode: max}
    - {metric: clips/mean_recall, mode: max}
checkpoint: {every: 10m}
