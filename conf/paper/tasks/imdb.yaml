# IMDB, with the test scores that Gururangan et al. (2020) report.
extends: ../adaptation_large.yaml
task:
  train: imdb/train.jsonl
  dev: imdb/dev.jsonl
  test: imdb/test.jsonl
  metric: macro_f1
published:
  base: 95.0 ± 0.2
  dapt: 95.4 ± 0.1
  not_dapt: 94.1 ± 0.4
  tapt: 95.5 ± 0.1
  dapt+tapt: 95.6 ± 0.1
  transfer: 95.0 ± 0.1
  curated: 95.7 ± 0.1
  dapt+curated: 95.8 ± 0.1
