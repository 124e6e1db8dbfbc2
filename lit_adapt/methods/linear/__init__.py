"""Linear baselines that need no pretrained transformer: `tfidf` and `word2vec`."""
