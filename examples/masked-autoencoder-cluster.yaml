# ViT-B/16 on ImageNet. Set the image, the storage and the paths to yours.
name: mae-vit-b
task: masked-autoencoder
image: registry.example/train:1
storage: s3://bucket/runs
args:
  train: /data/imagenet/train
  val: /data/imagenet/val
  check_files: false  # Each new node would otherwise decode 1.3 million files before it joins.
  image_size: 224
  patch_size: 16
  normalize_patches: true
  width: 768
  depth: 12
  heads: 12
resources: {nodes: 2-4, gpus: 8, cpus: 96, memory: 512Gi}
train:
  duration: 400 epochs
  batch_size: 4096
  micro_batch_size: 128
  loader_workers: 10
  optimizer: {name: adamw, lr: 2.4e-3, betas: [0.9, 0.95], weight_decay: 0.05}
  schedule: {name: cosine, warmup: 40 epochs, floor: 0.001}
validation:
  every: 5M samples
  max_samples: 5000
  best: [{metric: mse, mode: min}]
checkpoint: {every: 10m, permanent_every: 100 epochs}
