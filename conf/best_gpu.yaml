# `best` at a GPU's size: more trials, more unlabelled text, longer students, and masked-LM adaptation for
# the 100 epochs of Gururangan et al. 2020. A model with no language-model head omits that step.
extends: best
by_task_type:
  classification: &labels
    arms: [base, "self_train?", "tapt?+self_train?"]
    steps:
      tapt: {epochs: 100}
      finetune:
        sweep: {mask_rate: [0.15, 0, 0.3], layer_decay: [1, 0.7]}
        head_lr_scale: 10
      self_train:
        unlabelled: 20000
        max_steps: 1500
        validate_every: 250
        patience: 6
        sweep:
          - {drop_rate: 0.5}
          - {drop_rate: 0.15}
          - {drop_rate: 0, mask_rate: 0.3}
  multilabel: *labels
  regression: *labels
