# TAPT on a task's own texts, and on those of its domain's other task, at the size that suits that one.
arms: [tapt, transfer]
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
runs:
  chemprot:
    extends: tasks/chemprot.yaml
    steps.transfer: {files: rct-20k/train.jsonl, batch_size: 2048, lr: 5e-4}
  rct-20k:
    extends: tasks/rct-20k.yaml
    steps.transfer: {files: chemprot/train.jsonl, batch_size: 256, lr: 1e-4}
  citation_intent:
    extends: tasks/citation_intent.yaml
    steps.transfer: {files: sciie/train.jsonl}
  sciie:
    extends: tasks/sciie.yaml
    steps.transfer: {files: citation_intent/train.jsonl}
  hyperpartisan_news:
    extends: tasks/hyperpartisan_news.yaml
    steps.transfer: {files: ag/train.jsonl, batch_size: 2048, lr: 5e-4}
  ag:
    extends: tasks/ag.yaml
    steps.transfer: {files: hyperpartisan_news/train.jsonl, batch_size: 256, lr: 1e-4}
  amazon:
    extends: tasks/amazon.yaml
    steps.transfer: {files: imdb/train.jsonl}
  imdb:
    extends: tasks/imdb.yaml
    steps.transfer: {files: amazon/train.jsonl}
