# A tuned baseline, then a chain that suits the task's type: see docs/self-training.md.
# A step marked `?` is omitted if the run lacks its data. The sizes suit a CPU; best_gpu.yaml has larger ones.
by_task_type:
  classification: &labels
    arms: [base, "self_train?"]
    steps:
      finetune:
        sweep:
          - {mask_rate: 0.15}
          - {mask_rate: 0}
          - {mask_rate: 0.15, layer_decay: 0.7, head_lr_scale: 10}
      self_train:
        unlabelled: 6400
        max_steps: 400
        validate_every: 100
        sweep: {drop_rate: [0.5, 0.15]}
  multilabel: *labels
  regression: *labels
  ner:
    arms: [base, "multitask?"]
    steps:
      multitask: {head: tagger}
  qa:
    arms: [base, "multitask?"]
  multiple_choice:
    arms: [base, "multitask?"]
  seq2seq:
    arms: [base]
