# RCT-500, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation.yaml
task:
  train: rct-sample/train.jsonl
  dev: rct-sample/dev.jsonl
  test: rct-sample/test.jsonl
  metric: micro_f1
steps:
  finetune: {validate_every: 32}  # an epoch
published:
  base: 79.3 ± 0.6
  dapt: 82.5 ± 0.5
  tapt: 79.8 ± 1.4
  dapt+tapt: 83.0 ± 0.3
  curated: 83.4 ± 0.3
  dapt+curated: 83.8 ± 0.5
  random: 80.6 ± 0.4
  knn: 80.8 ± 0.6
  knn150: 81.2 ± 0.8
  knn500: 81.7 ± 0.4
