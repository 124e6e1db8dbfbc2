# The comparison in docs/results.md. Every adaptation gets the same 300 updates, so only the text differs.
model: distilbert/distilroberta-base
task:
  train: rct/train.jsonl
  dev: rct/dev300.jsonl
  test: rct/test1000.jsonl
  unlabelled: rct/unlabelled.txt
  metric: accuracy
domain: {files: biomed.txt.gz}
arms: [base, tfidf, tapt, curated, selected, knn, random, dapt]
steps:
  tapt: &budget {max_steps: 300, batch_size: 8}
  curated: *budget
  selected: *budget
  knn: *budget
  dapt: *budget
  finetune: {epochs: 3}
