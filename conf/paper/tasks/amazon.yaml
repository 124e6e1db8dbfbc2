# Helpfulness, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation_large.yaml
task:
  train: amazon/train.jsonl
  dev: amazon/dev.jsonl
  test: amazon/test.jsonl
  metric: macro_f1
published:
  base: 65.1 ± 3.4
  dapt: 66.5 ± 1.4
  not_dapt: 65.1 ± 2.8
  tapt: 68.5 ± 1.9
  dapt+tapt: 68.7 ± 1.8
  transfer: 65.0 ± 2.6
