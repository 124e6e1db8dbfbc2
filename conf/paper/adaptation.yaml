# The settings of "Don't Stop Pretraining" (Gururangan et al. 2020), for a task of under 5,000 rows. It needs GPUs.
model: FacebookAI/roberta-base
seeds: [0, 1, 2, 3, 4]
domain: {split_sentences: true, pool: 1000000}
steps:
  dapt: {max_steps: 12500, batch_size: 2048, lr: 5e-4, packing: blocks}
  tapt: {epochs: 100, batch_size: 256, lr: 1e-4}
  curated: &large {epochs: 100, batch_size: 2048, lr: 5e-4}
  knn: {<<: *large, k: 50}
  knn150: {like: knn, k: 150}
  knn500: {like: knn, k: 500}
  vampire: {sample: 1000000, embedding: paper}
  finetune: {epochs: 10, lr: 2e-5, warmup: 0, schedule: constant}
