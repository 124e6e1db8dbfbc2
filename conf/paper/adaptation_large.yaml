# The same for a larger task. The paper does not say which tasks had its shorter fine-tuning; we assume these.
extends: adaptation.yaml
steps:
  tapt: {batch_size: 2048, lr: 5e-4}
  finetune: {epochs: 3, warmup: 0.06, schedule: linear}
