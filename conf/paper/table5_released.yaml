# Table 5 from the authors' DAPT models, for those who lack their corpora.
arms: [base, from, tapt, from+tapt]
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
runs:
  chemprot:
    extends: tasks/chemprot.yaml
    steps.from.model: allenai/biomed_roberta_base
    published: {from: 84.2 ± 0.2, from+tapt: 84.4 ± 0.4}
  rct-20k:
    extends: tasks/rct-20k.yaml
    steps.from.model: allenai/biomed_roberta_base
    published: {from: 87.6 ± 0.1, from+tapt: 87.8 ± 0.1}
  citation_intent:
    extends: tasks/citation_intent.yaml
    steps.from.model: allenai/cs_roberta_base
    published: {from: 75.4 ± 2.5, from+tapt: 75.6 ± 3.8}
  sciie:
    extends: tasks/sciie.yaml
    steps.from.model: allenai/cs_roberta_base
    published: {from: 80.8 ± 1.5, from+tapt: 81.3 ± 1.8}
  hyperpartisan_news:
    extends: tasks/hyperpartisan_news.yaml
    steps.from.model: allenai/news_roberta_base
    published: {from: 88.2 ± 5.9, from+tapt: 90.0 ± 6.6}
  ag:
    extends: tasks/ag.yaml
    steps.from.model: allenai/news_roberta_base
    published: {from: 93.9 ± 0.2, from+tapt: 94.6 ± 0.1}
  amazon:
    extends: tasks/amazon.yaml
    steps.from.model: allenai/reviews_roberta_base
    published: {from: 66.5 ± 1.4, from+tapt: 68.7 ± 1.8}
  imdb:
    extends: tasks/imdb.yaml
    steps.from.model: allenai/reviews_roberta_base
    published: {from: 95.4 ± 0.1, from+tapt: 95.6 ± 0.1}
