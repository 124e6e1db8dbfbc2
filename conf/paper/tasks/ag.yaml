# AG News, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation_large.yaml
task:
  train: ag/train.jsonl
  dev: ag/dev.jsonl
  test: ag/test.jsonl
  metric: macro_f1
published:
  base: 93.9 ± 0.2
  dapt: 93.9 ± 0.2
  not_dapt: 93.5 ± 0.2
  tapt: 94.5 ± 0.1
  dapt+tapt: 94.6 ± 0.1
  transfer: 93.9 ± 0.2
