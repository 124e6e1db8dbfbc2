"""VAMPIRE as its paper's script trains it, in plain torch: dense input, batch 64 and plain Adam."""

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

VOCABULARY_SIZE = 30_000
TOPIC_COUNT = 81
BATCH_SIZE = 64
KL_WEIGHT = 0.001  # the initial value of its schedule, which holds for the first epoch


def build_count_matrix(texts):
    """Return the sparse (texts, vocabulary) word counts of `texts`."""
    vectorizer = CountVectorizer(
        stop_words="english",
        max_features=VOCABULARY_SIZE,
        token_pattern=r"\b[^\d\W]{3,30}\b",
        dtype=np.float32,
    )
    return sparse.csr_array(vectorizer.fit_transform(texts))


class DenseVampire(nn.Module):
    """The autoencoder for the vocabulary and word frequencies of the sparse matrix `counts`."""

    def __init__(self, counts):
        super().__init__()
        vocabulary_size = counts.shape[1]
        self.input_layer = nn.Linear(vocabulary_size, TOPIC_COUNT)
        self.topic_words = nn.Linear(TOPIC_COUNT, vocabulary_size, bias=False)
        self.hidden_layer, self.mean, self.log_variance = (
            nn.Linear(TOPIC_COUNT, TOPIC_COUNT) for _ in range(3)
        )
        self.norm = nn.BatchNorm1d(vocabulary_size, eps=0.001, momentum=0.001)
        self.norm.weight.requires_grad_(False)
        self.background = torch.from_numpy(counts.sum(axis=0) / counts.sum()).log()

    def embed_texts(self, bags):
        """Return h1 - 20 h2 + theta for the dense word counts `bags`."""
        first_hidden = self.input_layer(bags)
        second_hidden = self.hidden_layer(first_hidden)
        return first_hidden - 20 * second_hidden + self.mean(second_hidden).softmax(dim=-1)

    def forward(self, bags):
        hidden = self.hidden_layer(self.input_layer(bags))
        mean = self.mean(hidden)
        log_variance = self.log_variance(hidden)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp().clamp(max=10)
        logits = self.norm(
            self.topic_words(nn.functional.dropout(latent, 0.49).softmax(dim=-1)) + self.background
        )
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(dim=-1) / 2
        return (KL_WEIGHT * divergence - (bags * logits.log_softmax(dim=-1)).sum(dim=-1)).mean()


def train_dense(model, counts):
    """Train `model` for one epoch on the rows of the sparse matrix `counts`."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for start in range(0, counts.shape[0] - 1, BATCH_SIZE):
        model(torch.from_numpy(counts[start : start + BATCH_SIZE].toarray())).backward()
        optimizer.step()
        optimizer.zero_grad()
