"""`lit-adapt domains`: vocabulary overlap and language-model loss of corpora (Gururangan et al. 2020)."""
