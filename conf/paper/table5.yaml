# DAPT, TAPT and both, on eight tasks. docs/paper.md describes data_dir.
arms: [base, dapt, tapt, dapt+tapt]
# With every task's evaluation texts left out, a domain's tasks share one DAPT, in the other tables too.
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
runs:
  chemprot: {extends: [tasks/chemprot.yaml, domains/biomed.yaml]}
  rct-20k: {extends: [tasks/rct-20k.yaml, domains/biomed.yaml]}
  citation_intent: {extends: [tasks/citation_intent.yaml, domains/cs.yaml]}
  sciie: {extends: [tasks/sciie.yaml, domains/cs.yaml]}
  hyperpartisan_news: {extends: [tasks/hyperpartisan_news.yaml, domains/news.yaml]}
  ag: {extends: [tasks/ag.yaml, domains/news.yaml]}
  amazon: {extends: [tasks/amazon.yaml, domains/reviews.yaml]}
  imdb: {extends: [tasks/imdb.yaml, domains/reviews.yaml]}
