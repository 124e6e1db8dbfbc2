# SciERC, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation.yaml
task:
  train: sciie/train.jsonl
  dev: sciie/dev.jsonl
  test: sciie/test.jsonl
  metric: macro_f1
published:
  base: 77.3 ± 1.9
  dapt: 80.8 ± 1.5
  not_dapt: 79.2 ± 0.9
  tapt: 79.3 ± 1.5
  dapt+tapt: 81.3 ± 1.8
  transfer: 79.1 ± 2.5
