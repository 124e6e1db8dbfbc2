# Curated TAPT: more unlabelled text from each task's own source.
arms: [tapt, dapt+tapt, curated, dapt+curated]
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
runs:
  rct-sample:
    extends: [tasks/rct-sample.yaml, domains/biomed.yaml]
    task.unlabelled: rct-20k/train.jsonl
  hyperpartisan_news:
    extends: [tasks/hyperpartisan_news.yaml, domains/news.yaml]
    task.unlabelled: hyperpartisan_news/unlabelled.jsonl
  imdb:
    extends: [tasks/imdb.yaml, domains/reviews.yaml]
    task.unlabelled: imdb/unlabelled.jsonl
