"""A plain transformers token classifier with CrossNER's settings (Liu et al. 2021), scored by seqeval.

    python benchmarks/plain_tagger.py DIRECTORY_WITH_TRAIN_DEV_AND_TEST --bf16

The settings are Adam at a constant 5e-5, batches of 16, a tag on each word's first token, and early stopping
after 8 epochs without a better dev score.
"""

import argparse
import copy
import random
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from seqeval.metrics import f1_score

from lit_adapt.formats.spans.conll import read_sentences, select_tags

BATCH_SIZE = 16
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 8


def read_tagged_tokens(path: Path) -> list[tuple[list[str], Sequence[str]]]:
    """Return each sentence's tokens and tags."""
    sentences = list(read_sentences(path))
    tokens = [[sentence.text[start:end] for start, end in sentence.token_ranges] for sentence in sentences]
    return list(zip(tokens, select_tags(path, sentences, "entities", "task.label"), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()

    start_time = time.perf_counter()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, dev, test = (
        read_tagged_tokens(args.directory / f"{name}.txt") for name in ("train", "dev", "test")
    )
    tags = sorted({tag for _, row_tags in train + dev + test for tag in row_tags})
    transformers.set_seed(args.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForTokenClassification.from_pretrained(args.model, num_labels=len(tags)).to(
        device
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-5, fused=True)

    def run_batch(rows: list) -> tuple:
        inputs = tokenizer(
            [words for words, _ in rows], is_split_into_words=True, padding=True, return_tensors="pt"
        )
        labels = torch.full_like(inputs["input_ids"], -100)
        for row_index, (_, row_tags) in enumerate(rows):
            for word_index, tag in enumerate(row_tags):
                if token_range := inputs.word_to_tokens(row_index, word_index):
                    labels[row_index, token_range.start] = tags.index(tag)
        with torch.autocast(device, torch.bfloat16, enabled=args.bf16):
            return model(**inputs.to(device), labels=labels.to(device)), labels

    @torch.no_grad()
    def compute_f1(rows: list) -> float:
        model.eval()
        rows = sorted(rows, key=lambda row: len(row[0]))
        gold = []
        predicted = []
        for start in range(0, len(rows), BATCH_SIZE):
            output, labels = run_batch(rows[start : start + BATCH_SIZE])
            for predicted_ids, gold_ids in zip(output.logits.argmax(dim=-1).cpu(), labels, strict=True):
                gold.append([tags[tag_id] for tag_id in gold_ids[gold_ids >= 0]])
                predicted.append([tags[tag_id] for tag_id in predicted_ids[gold_ids >= 0]])
        return f1_score(gold, predicted)

    best_f1 = -1.0
    best_weights = None
    best_epoch = 0
    epoch = 0
    while epoch - best_epoch < MAX_EPOCHS_WITHOUT_IMPROVEMENT:
        random.shuffle(train)
        model.train()
        for start in range(0, len(train), BATCH_SIZE):
            run_batch(train[start : start + BATCH_SIZE])[0].loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        epoch += 1
        if (f1 := compute_f1(dev)) > best_f1:
            best_f1 = f1
            best_epoch = epoch
            best_weights = copy.deepcopy(model.state_dict())
        print(f"epoch {epoch}: dev {f1:.4f}", flush=True)
    model.load_state_dict(best_weights)
    test_f1 = compute_f1(test)
    print(f"dev {best_f1:.4f}, test {test_f1:.4f}, {epoch} epochs, {time.perf_counter() - start_time:.0f} s")


if __name__ == "__main__":
    main()
