"""The data sample and the models of `gpu_check.py`, made with no network."""

import csv
import json
import random
import re
from itertools import islice
from pathlib import Path

import torch
import transformers

from lit_adapt.config.schema import Config
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.formats.writing import write_rows
from lit_adapt.nn.pretrained import load_tokenizer, save_model_and_tokenizer, silence_transformers
from lit_adapt.pipeline.example import add_example_data

_SPLITS = ("train", "dev", "test")
_CORPUS_LINES_PER_ROW = 5
_ENTITY = re.compile(r"(?<= )(?:(?P<NAME>[A-Z][A-Za-z]+)|(?P<LONG>[a-z]{11,}))(?= )")
"""A rule that any tagger can learn, so that the check needs no annotated entities."""


def write_sample(directory: Path, task: Path | None, corpus: Path | None, row_count: int) -> None:
    """Write up to `row_count` training rows, smaller dev and test splits, entity rows and a corpus."""
    if task is None or corpus is None:
        example = add_example_data(Config(example="scipy", run_dir=str(directory / "example")))
        corpus = corpus or Path(example.domain.files[0])
    for split in _SPLITS:
        with open(
            task / f"{split}.jsonl" if task else getattr(example.task, split), encoding="utf-8"
        ) as file:
            rows = list(map(json.loads, file) if task else csv.DictReader(file))
        rows = random.Random(0).sample(rows, min(len(rows), row_count // (1 if split == "train" else 8)))
        if split == "train":
            labels = {row["label"] for row in rows}
        write_rows(directory / f"{split}.jsonl", [row for row in rows if row["label"] in labels])
        write_rows(directory / f"entities-{split}.jsonl", [_tag_entities(row["text"]) for row in rows])
    texts = islice(read_texts(corpus, ["text"]), _CORPUS_LINES_PER_ROW * row_count)
    (directory / "corpus.txt").write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")


def _tag_entities(text: str) -> dict:
    matches = _ENTITY.finditer(text)
    entities = [{"start": match.start(), "end": match.end(), "label": match.lastgroup} for match in matches]
    return {"text": text, "entities": entities}


def prepare_model(name: str | None, output_directory: Path, corpus: Path) -> Path:
    """Save a complete masked LM to `output_directory`, with random values for weights that `name` lacks."""
    torch.manual_seed(0)
    if name is None:
        size_overrides = {} if torch.cuda.is_available() else {"hidden_size": 48, "intermediate_size": 96}
        config = transformers.RobertaConfig(max_position_embeddings=514, type_vocab_size=1, **size_overrides)
        lines = corpus.read_text(encoding="utf-8").splitlines()
        tokenizer = transformers.RobertaTokenizer().train_new_from_iterator(lines, 8000, show_progress=False)
    else:
        config = transformers.AutoConfig.from_pretrained(name)
        tokenizer = load_tokenizer(name)
    with silence_transformers():
        try:
            model = transformers.AutoModelForMaskedLM.from_pretrained(name or "", dtype=torch.float32)
        except (OSError, ValueError):
            print(f"{name or 'The default model'} has no weights here, so they are initialised at random.")
            model = transformers.AutoModelForMaskedLM.from_config(config, dtype=torch.float32)
    save_model_and_tokenizer(model, tokenizer, output_directory)
    return output_directory
