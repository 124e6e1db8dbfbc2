# What each way costs, on RCT-500. After tables 7 and 8, all of it is cached.
extends: [tasks/rct-sample.yaml, domains/biomed.yaml]
arms: [base, tapt, knn, knn150, knn500, curated, dapt, dapt+tapt]
domain: {exclude: ["*/dev.jsonl", "*/test.jsonl"]}
task.unlabelled: rct-20k/train.jsonl
