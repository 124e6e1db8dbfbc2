"""Compare the throughput of PET's training and inference with a plain transformers loop.

    python benchmarks/few_shot_speed.py ag_news/train.jsonl

The implementations alternate on each round's sample, with the same pattern, loss, optimiser and threads. The
plain loop is padded to 256 tokens, as the paper's code pads, or to each batch's longest text. An update is
the paper's: 4 labelled and 12 unlabelled texts. Tokenising is timed, and each first update is not.
"""

import argparse
import json
import random
import time
from itertools import pairwise
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
import transformers
from timing import format_median_and_range
from training import choose_shared_hardware

from lit_adapt import PETDataModule, PETModule, PETStep, Prompt
from lit_adapt.training.trainer import fit

PATTERN = "{mask} News: {text}"
VERBALIZER = {"World": "World", "Sports": "Sports", "Business": "Business", "Sci/Tech": "Tech"}
LABELLED_BATCH_SIZE = 4
MLM_RATIO = 3
ALPHA = 1e-4
INFERENCE_BATCH_SIZE = 16


def time_lit_adapt(model, tokenizer, hardware, texts, labels, unlabelled, inference_texts):
    """Return the seconds per update, and per text of `inference_texts`."""
    update_end_times = []

    class UpdateTimer(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.callback_metrics["train_loss"].item()
            update_end_times.append(time.perf_counter())

    settings = PETStep(epochs=1, batch_size=LABELLED_BATCH_SIZE, mlm_ratio=MLM_RATIO, alpha=ALPHA, lr=1e-5)
    prompt = Prompt(tokenizer, PATTERN, VERBALIZER, max_length=256)
    start_time = time.perf_counter()
    labelled_store, unlabelled_store = (
        prompt.encode([[text] for text in batch_texts]) for batch_texts in (texts, unlabelled)
    )
    encoding_seconds = time.perf_counter() - start_time
    data_module = PETDataModule(prompt, (labelled_store, labels), unlabelled_store, settings)
    fit(PETModule(model, prompt, settings), data_module, hardware, callbacks=[UpdateTimer()])
    model.eval().to(hardware.device)
    start_time = time.perf_counter()
    prompt.predict_scores(model, prompt.encode([[text] for text in inference_texts]), hardware)
    inference_seconds = time.perf_counter() - start_time
    training_seconds = update_end_times[-1] - update_end_times[0] + encoding_seconds
    return training_seconds / (len(update_end_times) - 1), inference_seconds / len(inference_texts)


def time_transformers(model, tokenizer, hardware, texts, labels, unlabelled, inference_texts, padding):
    """Return the same timings as `time_lit_adapt`, for a transformers loop with the given `padding`."""
    word_ids = tokenizer(" " + " ".join(VERBALIZER.values()), add_special_tokens=False)["input_ids"]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    optimizer = torch.optim.AdamW(model.to(hardware.device).train().parameters(), lr=1e-5, fused=True)

    def encode_texts(batch_texts):
        formatted = [PATTERN.format(mask=tokenizer.mask_token, text=text) for text in batch_texts]
        return tokenizer(formatted, padding=padding, truncation=True, max_length=256, return_tensors="pt")

    def compute_label_scores(batch_texts):
        inputs = encode_texts(batch_texts).to(hardware.device)
        return model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][:, word_ids]

    update_end_times = []
    for start, end in pairwise(range(0, len(texts) + 1, LABELLED_BATCH_SIZE)):
        masked = encode_texts(unlabelled[MLM_RATIO * start : MLM_RATIO * end])
        masked["input_ids"], masked["labels"] = collator.torch_mask_tokens(masked["input_ids"])
        with hardware.autocast():
            loss = F.cross_entropy(
                compute_label_scores(texts[start:end]),
                torch.tensor(labels[start:end], device=hardware.device),
            )
            loss = (1 - ALPHA) * loss + ALPHA * model(**masked.to(hardware.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        update_end_times.append(time.perf_counter())
    model.eval()
    with torch.inference_mode(), hardware.autocast():
        for start in range(0, len(inference_texts), INFERENCE_BATCH_SIZE):
            compute_label_scores(inference_texts[start : start + INFERENCE_BATCH_SIZE]).cpu()
    inference_seconds = time.perf_counter() - update_end_times[-1]
    training_seconds = update_end_times[-1] - update_end_times[0]
    return training_seconds / (len(update_end_times) - 1), inference_seconds / len(inference_texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--updates", type=int, default=4, help="timed per round; padded to 256, a quarter")
    parser.add_argument("--texts", type=int, default=128, help="labelled per round; padded to 256, a quarter")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.file.read_text(encoding="utf-8").splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    hardware = choose_shared_hardware()
    implementations = {
        "lit-adapt": (time_lit_adapt, 1),
        "padded per batch": (time_transformers, 1, "longest"),
        "padded to 256": (time_transformers, 4, "max_length"),
    }
    seconds = {name: [] for name in implementations}
    for round_index in range(args.rounds):
        random.Random(round_index).shuffle(rows)
        texts = [row["text"] for row in rows]
        labels = [list(VERBALIZER).index(row["label"]) for row in rows]
        for name, (time_implementation, divisor, *options) in implementations.items():
            labelled_count = LABELLED_BATCH_SIZE * (1 + max(1, args.updates // divisor))
            sample = (
                texts[:labelled_count],
                labels[:labelled_count],
                texts[labelled_count : (1 + MLM_RATIO) * labelled_count],
                texts[-args.texts // divisor :],
            )
            model = transformers.AutoModelForMaskedLM.from_pretrained(args.model)
            seconds[name].append(time_implementation(model, tokenizer, hardware, *sample, *options))
    for phase_index, (title, text_count) in enumerate(
        [("training", LABELLED_BATCH_SIZE * (1 + MLM_RATIO)), ("labelling", 1)]
    ):
        for name, rounds in seconds.items():
            rates = [text_count / timing[phase_index] for timing in rounds]
            ratios = [
                timing[phase_index] / reference_timing[phase_index]
                for timing, reference_timing in zip(rounds, seconds["lit-adapt"], strict=True)
            ]
            throughput = format_median_and_range(rates, 1)
            slowdown = format_median_and_range(ratios, 2)
            print(f"{title}, {name}: {throughput} texts/s, {slowdown}x lit-adapt's time")


if __name__ == "__main__":
    main()
