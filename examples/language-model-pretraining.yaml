# Trains a small relative of SmolLM2 from scratch on Python's manual: apt-get install python3.11-doc
name: language-model-pretraining
task: language-model
args:
  model: HuggingFaceTB/SmolLM2-135M
  pretrained: false
  config: {hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2,
           num_attention_heads: 4, num_key_value_heads: 2, head_dim: 16}
  train: /usr/share/doc/python3.11/html/_sources/**/*.txt
  val: 0.01
  length: 128
  separate_documents: true
resources: {gpus: auto}
train:
  duration: 200k tokens
  batch_size: 8
  micro_batch_size: 2
  optimizer: {name: adamw, lr: 5e-3, betas: [0.9, 0.95], weight_decay: 0.1}
  schedule: {name: cosine, warmup: 5%}
  clip_grad_norm: 1.0
validation: {at_start: true, every: 50k tokens, max_samples: 64}
logging: {every: 25k tokens}
