# RCT, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation_large.yaml
task:
  train: rct-20k/train.jsonl
  dev: rct-20k/dev.jsonl
  test: rct-20k/test.jsonl
  metric: micro_f1
published:
  base: 87.2 ± 0.1
  dapt: 87.6 ± 0.1
  not_dapt: 86.9 ± 0.1
  tapt: 87.7 ± 0.1
  dapt+tapt: 87.8 ± 0.1
  transfer: 87.1 ± 0.4
