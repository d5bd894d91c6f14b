# Fine-tunes distilgpt2 on Python's language reference. The first run downloads the model (350 MB).
name: language-model
task: language-model
args:
  model: distilbert/distilgpt2
  train: "sample:python-reference"
  val: 0.05
  length: 64
resources: {gpus: auto}
train:
  duration: 10k tokens
  batch_size: 8
  micro_batch_size: 4
  optimizer: {name: adamw, lr: 1e-4}
  schedule: {name: linear, warmup: 2 steps}
  clip_grad_norm: 1.0
validation: {at_start: true, max_samples: 48}
checkpoint: {keep: 1}
logging: {every: 5 steps}
