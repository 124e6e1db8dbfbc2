# TAPT with each text's nearest domain sentences, and with random ones.
arms: [base, tapt, random, knn, knn150, knn500, dapt]
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
runs:
  chemprot: {extends: [tasks/chemprot.yaml, domains/biomed.yaml]}
  rct-sample: {extends: [tasks/rct-sample.yaml, domains/biomed.yaml]}
  citation_intent: {extends: [tasks/citation_intent.yaml, domains/cs.yaml]}
