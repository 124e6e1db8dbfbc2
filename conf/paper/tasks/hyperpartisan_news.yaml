# HyperPartisan, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation.yaml
task:
  train: hyperpartisan_news/train.jsonl
  dev: hyperpartisan_news/dev.jsonl
  test: hyperpartisan_news/test.jsonl
  metric: macro_f1
steps:
  finetune: {validate_every: 33}  # an epoch
published:
  base: 86.6 ± 0.9
  dapt: 88.2 ± 5.9
  not_dapt: 76.4 ± 4.9
  tapt: 90.4 ± 5.2
  dapt+tapt: 90.0 ± 6.6
  transfer: 82.2 ± 7.7
  curated: 89.9 ± 9.5
  dapt+curated: 92.1 ± 3.6
