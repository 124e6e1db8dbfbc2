# 50NN-TAPT and RAND-TAPT on your own files. Give task.train, task.dev, task.test and domain.files.
extends: adaptation.yaml
arms: [base, knn, random]
