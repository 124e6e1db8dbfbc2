# ACL-ARC, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation.yaml
task:
  train: citation_intent/train.jsonl
  dev: citation_intent/dev.jsonl
  test: citation_intent/test.jsonl
  metric: macro_f1
published:
  base: 63.0 ± 5.8
  dapt: 75.4 ± 2.5
  not_dapt: 66.4 ± 4.1
  tapt: 67.4 ± 1.8
  dapt+tapt: 75.6 ± 3.8
  transfer: 64.1 ± 2.7
  random: 69.7 ± 3.4
  knn: 70.7 ± 2.8
  knn150: 73.3 ± 2.7
  knn500: 75.5 ± 1.9
