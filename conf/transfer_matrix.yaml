# Trained on each data set, tested on each. Run it in a directory that holds CrossNER's `ai` and `science`,
# or copy it and name your own files. The run directory gets the heat map, transfer.svg.
model: google-bert/bert-base-cased
task:
  type: ner
  shots: 0
  test: ai/test.txt  # the column `test`
  more_tests:
    science: science/test.txt
steps:
  ai: {like: multitask, files: ai/train.txt, max_steps: 800}
  science: {like: multitask, files: science/train.txt, max_steps: 800}
arms: [ai+zero_shot, science+zero_shot]
seeds: [0]
