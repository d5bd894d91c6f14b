# yaml-language-server: $schema=../launcher/spec.schema.json
name: diffusion
task: diffusion.py:Diffusion
resources: {gpus: auto}
train:
  duration: 8000 steps
  batch_size: 128
  optimizer: {name: adamw, lr: 3e-3}
  schedule: {warmup: 2%}
  ema: 0.998
validation: {every: 25%}
logging: {every: 25%}
