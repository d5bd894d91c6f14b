# yaml-language-server: $schema=../launcher/spec.schema.json
name: gan
task: gan.py:Gan
resources: {gpus: auto}
train:
  duration: 4000 steps
  batch_size: 128
  schedule: {name: wsd, decay: 30%}
validation: {every: 25%}
logging: {every: 25%}
