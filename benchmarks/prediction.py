"""Prediction speed, compared with plain transformers at batch size 32, on the first rows of a file.

    python benchmarks/prediction.py RUN_DIR/models/ARM TEST.jsonl

The baseline is `transformers.pipeline` where one applies, and otherwise a loop: `generate` for seq2seq,
every layer's mean for `frozen`, and overflowing tokens for windows. It runs on the rows in order, and
sorted by length. The variants alternate, with their models already loaded. Tokenising is timed.
"""

import argparse
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import format_median_and_range

import lit_adapt
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.predictors.layout import find_backbone, read_metadata

BATCH_SIZE = 32
AUTO_CLASSES = {
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "transformer": transformers.AutoModelForSequenceClassification,
    "frozen": transformers.AutoModel,
}


def create_reference_predictor(model_directory: Path, device: torch.device) -> Callable[[list[str]], list]:
    """Return a function that runs the model in `model_directory` on `device`, in plain transformers."""
    metadata = read_metadata(model_directory)
    backbone_directory = find_backbone(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone_directory)
    has_windows = metadata.get("long_texts", {}).get("long_texts") == "windows"
    if metadata["kind"] == "transformer" and not has_windows:
        pipeline = transformers.pipeline(
            "text-classification", str(model_directory), batch_size=BATCH_SIZE, truncation=True, device=device
        )
        return lambda texts: [output["label"] for output in pipeline(texts)]
    model = AUTO_CLASSES[metadata["kind"]].from_pretrained(backbone_directory).to(device)

    @torch.inference_mode()
    def predict_batch(texts: list[str]) -> list:
        texts = [f"{metadata['prefix']} {text}" for text in texts] if metadata.get("prefix") else texts
        inputs = tokenizer(
            texts, padding=True, truncation=True, return_overflowing_tokens=has_windows, return_tensors="pt"
        ).to(device)
        if metadata["kind"] == "seq2seq":
            return [
                text.strip()
                for text in tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
            ]
        if has_windows:
            example_indices = inputs.pop("overflow_to_sample_mapping")
            logits = model(**inputs).logits
            return [
                model.config.id2label[int(logits[example_indices == row_index].mean(dim=0).argmax())]
                for row_index in range(len(texts))
            ]
        pooling_weights = inputs["attention_mask"] / inputs["attention_mask"].sum(dim=1, keepdim=True)
        states = model(**inputs, output_hidden_states=True).hidden_states
        return list(
            torch.stack([(hidden * pooling_weights[..., None]).sum(dim=1) for hidden in states], dim=1).cpu()
        )

    return lambda texts: [
        row
        for start in range(0, len(texts), BATCH_SIZE)
        for row in predict_batch(texts[start : start + BATCH_SIZE])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    predictor = lit_adapt.load(args.model_dir)
    hardware = choose_hardware(TrainerConfig())
    texts = list(islice(read_texts(args.file, predictor.text_columns or ["text"]), args.rows))
    predict_reference = hardware.autocast()(create_reference_predictor(args.model_dir, hardware.device))
    variants = {
        "lit-adapt": predictor.predict,
        "stock": predict_reference,
        "sorted": lambda rows: predict_reference(sorted(rows, key=len)),
    }
    rates = {name: [] for name in variants}
    predictions = {}
    for predict in variants.values():
        predict(texts[:4])
    for _ in range(args.rounds):
        for name, predict in variants.items():
            start_time = time.perf_counter()
            predictions[name] = predict(texts)
            rates[name].append(len(texts) / (time.perf_counter() - start_time))
    for name, variant_rates in rates.items():
        ratios = [
            rate / variant_rate for rate, variant_rate in zip(rates["lit-adapt"], variant_rates, strict=True)
        ]
        print(
            f"{name:8} {format_median_and_range(variant_rates, 1)} rows/s   "
            f"lit-adapt is {format_median_and_range(ratios, 2)}x"
        )
    if isinstance(predictions["lit-adapt"][0], str) and isinstance(predictions["stock"][0], str):
        agreement = np.equal(predictions["lit-adapt"], predictions["stock"]).mean()
        print(f"The same prediction for {agreement:.1%} of the rows.")


if __name__ == "__main__":
    main()
