"""Describes what was read from the user's files, for `lit-adapt inspect`."""

from collections import Counter
from typing import Any

import numpy as np

from lit_adapt.config.schema import Config
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import check_label_variants
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path
from lit_adapt.formats.spans.files import get_input_reader
from lit_adapt.pipeline.example import add_example_data
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.input_paths import resolve_input_files
from lit_adapt.pipeline.inputs import Inputs, read_splits


def inspect_inputs(config: Config) -> dict[str, Any]:
    """Return a description of each split and corpus that `config` names."""
    config = add_example_data(resolve_input_files(config, refresh=True))
    splits = read_splits(config.task)
    if "train" in splits:
        check_label_variants(splits["train"])
    entries = {name: _describe_split(name, splits, config) for name in splits}
    corpora: dict[str, tuple] = {
        "domain": (
            config.domain.files,
            "domain.files",
            config.domain.text,
            "domain.text",
            config.domain.sentence_language,
        ),
        "unlabelled": (
            config.task.unlabelled,
            "task.unlabelled",
            config.task.unlabelled_columns,
            "task.text",
        ),
    }
    if corpora := {name: source for name, source in corpora.items() if source[0]}:
        inputs = Inputs(config, FileCache(expand_user_path(config.cache_dir)))
        for name, source in corpora.items():
            corpus = inputs.make_corpus(name, files=inputs.read_files(*source))
            paths = sorted(str(file.path) for file in corpus.files)
            entries[name] = {
                "files": paths,
                "rows": corpus.num_texts,
                "evaluation_texts": corpus.contaminated_text_count,
            }
    if not entries:
        raise UserError("There is nothing to inspect. Set task.train=FILE or domain.files=FILES.")
    return entries


def _describe_split(name: str, splits: dict[str, Split], config: Config) -> dict[str, Any]:
    """Return the size, columns, labels and overlaps of `splits[name]`."""
    split: Split = splits[name]
    word_counts = [sum(len(text.split()) for text in row) for row in split.texts]
    first_record = next(get_input_reader(split.type)(split.path, config.task.text, ""))
    return {
        "file": str(split.path),
        "rows": len(split),
        "columns": list(first_record.cells),
        "labels": dict(sorted(Counter(name for names in split.class_names for name in names).items())),
        "words": {"min": min(word_counts), "median": float(np.median(word_counts)), "max": max(word_counts)},
        "repeated": len(split) - len(set(split.row_keys)),
        "also_in": {
            other_name: sum(split.find_overlaps(splits[other_name]))
            for other_name in splits
            if other_name != name
        },
        "first": {"text": list(split.texts[0]), "label": split.labels[0]},
    }
