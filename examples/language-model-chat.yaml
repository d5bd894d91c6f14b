# Teaches SmolLM2 to answer as Python's docstrings do, with LoRA. The first run downloads the model (270 MB).
name: language-model-chat
task: language-model
args:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  train: "sample:python-questions"
  val: 0.1
  chat: true
  length: 128
  lora: 8
  prompts: ["What does math.hypot do?"]
resources: {gpus: auto}
train:
  duration: 20 steps
  batch_size: 8
  micro_batch_size: 4
  optimizer: {name: adamw, lr: 5e-4}
  schedule: {name: linear, warmup: 2 steps}
  clip_grad_norm: 1.0
validation: {at_start: true, max_samples: 32}
checkpoint: {keep: 1}
logging: {every: 5 steps}
