"""Operator calls per update on the CUDA path in bf16, for lit-adapt and the transformers Trainer.

    python benchmarks/operator_calls.py

It needs no GPU. Both train a model with roberta-base's twelve layers but a small width on the CPU, where the
operators that CUDA would select for attention and dropout are substituted. The count is of the calls that
reach torch's dispatcher below autograd in one whole update. Kernels are those that are not views.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from training import InOrderTrainer, UpdateTimer, make_training_arguments

import lit_adapt
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.nn.attention import attend_packed
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.training.trainer import fit

BATCH_SIZE = 16
UPDATE_COUNT = 4


class OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.counts[operator] += operator.namespace == "aten"
        if "attention" not in operator.__name__:
            return operator(*args, **kwargs or {})
        # These have no CPU kernel, so they return zeros of the right shapes.
        outputs = operator(
            *tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs or {}
        )
        return tree_map_only(torch.Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"), outputs)


class UpdateCounts(UpdateTimer):
    """Records the calls from the end of each update to the end of the next."""

    def __init__(self, counter: OperatorCounter) -> None:
        self.counter = counter
        self.updates: list[Counter] = []

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self.updates.append(self.counter.counts)
        self.counter.counts = Counter()

    on_step_end = on_train_batch_end


def attend_efficiently(q: Any, k: Any, v: Any, attn_mask: Any, dropout_p: float, **_: Any) -> torch.Tensor:
    """Call the operator that `scaled_dot_product_attention` selects on CUDA for a boolean mask."""
    bias = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype).expand(-1, q.shape[1], -1, -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout_p)[0]


def count_calls(implementation: str, is_classifier: bool, directory: Path) -> Counter:
    rng = np.random.default_rng(0)
    texts = ["a" * length for length in rng.integers(10, 60, BATCH_SIZE * UPDATE_COUNT)]
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a"])
    }
    tokenizer = transformers.RobertaTokenizer(vocab=vocabulary, merges=[])
    store, _ = lit_adapt.tokenize_examples(texts, tokenizer, directory, max_length=64)
    labels = rng.integers(2, size=len(texts))
    config = transformers.RobertaConfig(vocab_size=64, hidden_size=96, intermediate_size=96)
    hardware = choose_hardware(TrainerConfig(accelerator="cpu", precision="bf16-mixed"))
    if is_classifier:
        model = transformers.RobertaForSequenceClassification(config)
        module = lit_adapt.ClsFinetuneModule(model, lit_adapt.FinetuneStep(epochs=1, batch_size=BATCH_SIZE))
        data_module = lit_adapt.TaskDataModule((store, labels), batch_size=BATCH_SIZE)
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        model = transformers.RobertaForMaskedLM(config)
        module = lit_adapt.MLMAdaptModule(model, lit_adapt.MLMStep(epochs=1, batch_size=BATCH_SIZE))
        data_module = lit_adapt.DomainDataModule(store, tokenizer, module.settings, held_out=store)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    replacements = {
        "torch.nn.functional.dropout": lambda values, rate, *_: torch.native_dropout(values, rate, True)[0],
        "torch.nn.functional.scaled_dot_product_attention": attend_efficiently,
        "lit_adapt.nn.dropout.sample_dropout_mask": lambda *_: None,
        "lit_adapt.nn.families.base.select_attention": lambda _: attend_packed,
        "lit_adapt.nn.attention.supports_flash_attention": lambda *_: True,
        "lit_adapt.nn.forward._use_sparse_tied_embeddings": lambda _: nullcontext(),
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        counts = UpdateCounts(stack.enter_context(OperatorCounter()))
        if implementation == "lit-adapt":
            fit(module, data_module, hardware, callbacks=[counts])
        else:
            rows = [{"input_ids": store[index].tolist()} for index in range(len(store))]
            if is_classifier:
                rows = [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
            options = make_training_arguments(directory, module.settings, hardware)
            InOrderTrainer(model, options, collator, rows, callbacks=[counts]).train()
    return counts.updates[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--top", type=int, default=0, help="also list this many of the most frequent")
    top_count = parser.parse_args().top
    for workload in ("fine-tuning", "masked LM"):
        for implementation in ("lit-adapt", "stock"):
            with tempfile.TemporaryDirectory() as directory:
                counts = count_calls(implementation, workload == "fine-tuning", Path(directory))
            kernel_count = sum(call_count for operator, call_count in counts.items() if not operator.is_view)
            print(f"RESULT {workload}, {implementation}: {counts.total():,} calls, {kernel_count:,} kernels")
            for operator, call_count in counts.most_common(top_count):
                print(f"{call_count:6} {operator}")


if __name__ == "__main__":
    main()
