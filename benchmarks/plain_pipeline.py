"""Adapting, fine-tuning and predicting with plain transformers, as its example scripts do.

python benchmarks/plain_pipeline.py train MODEL SPLITS_DIRECTORY OUTPUT_DIRECTORY
python benchmarks/plain_pipeline.py predict MODEL ROWS.jsonl OUTPUT_FILE
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def run_training(model_name: str, splits_directory: Path, output_path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    splits = {}
    labels = sorted({row["label"] for row in read_rows(splits_directory / "train.jsonl")})
    for split in ("train", "dev", "test"):
        rows = read_rows(splits_directory / f"{split}.jsonl")
        input_ids = tokenizer([row["text"] for row in rows], truncation=True, max_length=512)["input_ids"]
        splits[split] = [
            {"input_ids": row_ids, "label": labels.index(row["label"])}
            for row_ids, row in zip(input_ids, rows, strict=True)
        ]

    def make_training_arguments(batch_size: int) -> transformers.TrainingArguments:
        batch_sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": 32}
        common_arguments = {"save_strategy": "no", "report_to": "none", "optim": "adamw_torch_fused"}
        return transformers.TrainingArguments(
            str(output_path),
            num_train_epochs=1,
            bf16=torch.cuda.is_available(),
            **batch_sizes,
            **common_arguments,
        )

    texts = [[{"input_ids": row["input_ids"]} for row in splits[split]] for split in ("train", "dev")]
    model = transformers.AutoModelForMaskedLM.from_pretrained(model_name)
    trainer = transformers.Trainer(
        model, make_training_arguments(32), transformers.DataCollatorForLanguageModeling(tokenizer), *texts
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model(output_path / "adapted")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        output_path / "adapted", num_labels=len(labels)
    )
    trainer = transformers.Trainer(
        model,
        make_training_arguments(16),
        transformers.DataCollatorWithPadding(tokenizer),
        splits["train"],
        splits["dev"],
    )
    trainer.train()
    trainer.evaluate()
    trainer.predict(splits["test"])
    trainer.save_model(output_path / "classifier")


def run_prediction(model_name: str, path: Path, output_path: Path) -> None:
    rows = read_rows(path)
    pipeline = transformers.pipeline(
        "text-classification",
        model_name,
        batch_size=32,
        truncation=True,
        dtype=torch.bfloat16 if torch.cuda.is_available() else None,
    )
    predictions = pipeline([row["text"] for row in rows])
    output_path.write_text(
        "".join(
            json.dumps(row | prediction) + "\n" for row, prediction in zip(rows, predictions, strict=True)
        )
    )


if __name__ == "__main__":
    {"train": run_training, "predict": run_prediction}[sys.argv[1]](
        sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
    )
