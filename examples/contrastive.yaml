# yaml-language-server: $schema=../launcher/spec.schema.json
name: contrastive
task: contrastive.py:Contrastive
resources: {gpus: auto}
train:
  duration: 600 steps
  batch_size: 256
  micro_batch_size: 8
  optimizer: {name: adamw, lr: 5e-3, weight_decay: 0.1}
  schedule: {name: cosine, warmup: 5%}
validation: {every: 25%, batch_size: 120}
logging: {every: 25%}
