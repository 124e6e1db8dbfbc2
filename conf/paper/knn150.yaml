# 150NN-TAPT. It reuses the VAMPIRE and the search of knn50.
extends: knn50.yaml
steps:
  knn: {k: 150}
