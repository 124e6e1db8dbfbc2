"""VAMPIRE: a bag-of-words variational autoencoder, as a learner and as a selector."""
