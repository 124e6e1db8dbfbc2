# Which SciPy subpackage does this sentence document? Sized for two CPU cores.
# The data is written to runs/quickstart/data: open it to see what your own files should look like.
example: scipy
model: distilbert/distilroberta-base
arms: [base, dapt, tfidf]
seeds: [0, 1]
run_dir: runs/quickstart
task:
  metric: accuracy
steps:
  dapt:
    max_steps: 80
    batch_size: 24
    dropout: 0  # one pass over fresh text has nothing to overfit
    held_out_tokens: 2048
  finetune:
    max_steps: 120
    batch_size: 12
    lr: 1e-4
