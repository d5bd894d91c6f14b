# A full-size U-Net on a folder with images/ and masks/. Set the image, the storage and the paths to yours.
name: unet
task: segmentation
image: registry.example/train:1
storage: s3://bucket/runs
args:
  train: /data/segmentation/train
  val: /data/segmentation/val
  crop_size: 512
  width: 64
  depth: 4
resources: {nodes: 1-2, gpus: 4, cpus: 32, memory: 128Gi}
train:
  duration: 300 epochs
  batch_size: 32
  micro_batch_size: 4
  channels_last: true
  optimizer: {name: sgd, lr: 0.01, momentum: 0.9, nesterov: true, weight_decay: 3e-5}
  schedule: {name: polynomial, warmup: 5 epochs}
  clip_grad_norm: 12
validation:
  every: 2 epochs
  best: [{metric: dice, mode: max}]
  early_stop: {patience: 15, min_duration: 60 epochs}
