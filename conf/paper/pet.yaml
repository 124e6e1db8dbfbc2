# PET and iPET, sized as in Schick and Schütze (2021). It needs GPUs. The pet_TASK recipes extend it.
# Give task.train and task.test. The paper counts labels in all, and task.shots counts them per class.
model: FacebookAI/roberta-large
arms: [base, pet, ipet]
task: {metric: accuracy}
steps:
  finetune: &optimiser {max_steps: 250, lr: 1e-5, warmup: 0, weight_decay: 0.01, max_length: 256}
  pet:
    <<: *optimiser
    max_steps: 1000
    batch_size: 4
    mlm_ratio: 3
    repetitions: 3
    calibrate: false
    student: {<<: *optimiser, max_steps: 5000}
  ipet: {peer_share: 0.25}
