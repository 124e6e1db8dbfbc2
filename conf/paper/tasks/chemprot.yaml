# ChemProt, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation.yaml
task:
  train: chemprot/train.jsonl
  dev: chemprot/dev.jsonl
  test: chemprot/test.jsonl
  metric: micro_f1
published:
  base: 81.9 ± 1.0
  dapt: 84.2 ± 0.2
  not_dapt: 79.4 ± 1.3
  tapt: 82.6 ± 0.4
  dapt+tapt: 84.4 ± 0.4
  transfer: 80.4 ± 0.6
  random: 81.9 ± 0.6
  knn: 83.3 ± 0.7
  knn150: 83.2 ± 0.6
  knn500: 83.3 ± 0.7
