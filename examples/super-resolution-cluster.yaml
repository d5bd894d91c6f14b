# An EDSR of the baseline size at x4, on DIV2K. Set the image, the storage and the paths to yours.
name: edsr-x4
task: super-resolution
image: registry.example/train:1
storage: s3://bucket/runs
args:
  train: {lr: /data/DIV2K/DIV2K_train_LR_bicubic/X4, hr: /data/DIV2K/DIV2K_train_HR}
  val:
    div2k: {lr: /data/DIV2K/DIV2K_valid_LR_bicubic/X4, hr: /data/DIV2K/DIV2K_valid_HR}
    set14: /data/Set14
  scale: 4
  crop_size: 192
  crops_per_image: 20
  width: 64
  depth: 16
  loss: charbonnier
  border: 4
  clamp: true
resources: {nodes: 1-2, gpus: 4, cpus: 64, memory: 128Gi}
train:
  duration: 150000 steps
  batch_size: 64
  micro_batch_size: 8
  precision: fp16
  channels_last: true
  loader_workers: 14
  optimizer: {name: adam, lr: 2e-4}
  schedule: {name: cosine, warmup: 1000 steps, floor: 0.005}
validation:
  every: 5000 steps
  batch_size: 4
  best: [{metric: div2k/psnr, mode: max}]
