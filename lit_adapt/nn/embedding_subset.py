"""Training only the embedding rows that a task's tokens use.

AdamW changes a row that never has a gradient by weight decay alone, so such rows need no gradient, no moments
and no pass through the optimizer. They are most of the table, which is most of a small or multilingual model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SUBSET_PARAMETER = "used_rows"


class EmbeddingSubset(nn.Module):
    """The rows of `table` at the distinct `token_ids`. Looking up any other token is an index error."""

    row_indices: Tensor

    def __init__(self, table: nn.Embedding, token_ids: Tensor) -> None:
        super().__init__()
        rows = table.weight.detach()[token_ids]
        # No token maps to the last row, so it records the weight decay that is due to the omitted rows.
        self.used_rows = nn.Parameter(torch.cat([rows, torch.ones_like(rows[:1])]))
        row_indices = torch.full((len(table.weight),), len(self.used_rows))
        row_indices[token_ids] = torch.arange(len(token_ids))
        self.register_buffer("row_indices", row_indices.to(rows.device), persistent=False)
        has_padding = table.padding_idx is not None and table.padding_idx in token_ids
        self.padding_idx = int(row_indices[table.padding_idx]) if has_padding else None

    def forward(self, input_ids: Tensor) -> Tensor:
        return F.embedding(self.row_indices[input_ids], self.used_rows, self.padding_idx)


@contextmanager
def use_embedding_subset(model: Any, token_ids: Tensor) -> Iterator[None]:
    """Replace the input embeddings of `model` by the rows at `token_ids`, and write them back on exit."""
    table = model.get_input_embeddings()
    subset = EmbeddingSubset(table, token_ids)
    model.set_input_embeddings(subset)
    try:
        yield
    finally:
        rows = subset.used_rows.detach().to(table.weight.device)
        table.weight.detach().mul_(rows[-1])[token_ids] = rows[:-1]
        model.set_input_embeddings(table)
