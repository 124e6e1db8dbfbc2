# kNN-TAPT at three sizes, each beside its random control. One VAMPIRE and one search serve them all.
# Give task.train, task.test and domain.files.
arms: [tapt, knn, random, knn150, random150, knn500, random500]
steps:
  knn150: {like: knn, k: 150}
  knn500: {like: knn, k: 500}
  random150: {like: random, match: knn150}
  random500: {like: random, match: knn500}
