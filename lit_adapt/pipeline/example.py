"""The sample data of `example=scipy`: which SciPy subpackage does this sentence document?

It comes from the installed SciPy's docstrings, so nothing is downloaded. Functions, not sentences,
are divided between the splits, and the domain is the training split's unlabelled sentences.
"""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from itertools import compress, cycle

from lit_adapt.config.schema import Config
from lit_adapt.datasets.decontamination import find_overlapping_texts
from lit_adapt.formats.files import expand_user_path, write_text
from lit_adapt.formats.writing import write_rows

_SUBPACKAGES = ("signal", "stats", "linalg", "optimize", "interpolate", "spatial")
_SUBMODULES = {"spatial": ("scipy.spatial.distance", "scipy.spatial.transform")}
_ROWS_PER_LABEL = {"train": 20, "dev": 10, "test": 60}
_SPLIT_CYCLE = ["train", "test", "train", "dev", "train", "test", "train"]
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_PROSE = re.compile(r"[A-Z][\w\s,;'\"`()/-]+\.")


def add_example_data(config: Config) -> Config:
    """Return `config` with the sample files as its data. Existing files are kept, with the user's edits."""
    if config.example is None or config.task.train:
        return config
    data_directory = expand_user_path(config.run_dir or "runs/example") / "data"
    paths = {split: data_directory / f"{split}.csv" for split in _ROWS_PER_LABEL} | {
        "domain": data_directory / "domain.txt"
    }
    if missing_names := [name for name, path in paths.items() if not path.exists()]:
        rows, domain_sentences = _sample_data()
        for name in missing_names:
            if name == "domain":
                write_text(paths[name], "\n".join(domain_sentences) + "\n")
            else:
                write_rows(paths[name], rows[name])
    train_path, dev_path, test_path, domain_path = map(str, paths.values())
    return replace(
        config,
        task=replace(
            config.task,
            train=train_path,
            dev=config.task.dev or (None if config.task.folds else dev_path),
            test=config.task.test or test_path,
        ),
        domain=replace(config.domain, files=config.domain.files or [domain_path]),
    )


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _iterate_docstrings(label: str) -> Iterator[str]:
    """Yield the docstrings of the public functions and classes in the subpackage `label`."""
    for module in map(import_module, [f"scipy.{label}", *_SUBMODULES.get(label, ())]):
        for member in (getattr(module, name) for name in module.__all__):
            if inspect.isroutine(member) or inspect.isclass(member):
                yield inspect.getdoc(member) or ""


def _extract_sentences(docstring: str) -> list[str]:
    """Return the sentences in the introduction, parameters and notes of `docstring`."""
    introduction, *titles_and_bodies = _SECTION.split(docstring)
    sections = dict(zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True))
    # A parameter's description is indented under its name.
    parameters = re.sub(r"^\S.*$", "", sections.get("Parameters", ""), flags=re.MULTILINE)
    paragraphs = re.split(r"\n\s*\n", "\n\n".join([introduction, parameters, sections.get("Notes", "")]))
    sentences = (
        sentence
        for paragraph in paragraphs
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
    )
    return [
        sentence.replace("`", "")
        for sentence in sentences
        if _PROSE.fullmatch(sentence) and 8 <= len(sentence.split()) <= 30
    ]


def _sample_data() -> tuple[dict[str, list[dict[str, str]]], list[str]]:
    """Return the labelled rows by split, and the domain's sentences."""
    candidates = []
    for label in _SUBPACKAGES:
        # Ordered by prose alone, since SciPy generates examples with random numbers on import.
        documents = sorted(
            map(_extract_sentences, set(_iterate_docstrings(label))),
            key=lambda sentences: _hash_text(str(sentences)),
        )
        for sentences, split in zip(documents, cycle(_SPLIT_CYCLE)):
            candidates += [(text, label, split) for text in dict.fromkeys(sentences)]
    # Remove each sentence that occurs in several docstrings, as it identifies no single function.
    occurrence_counts = Counter(text for text, _, _ in candidates)
    candidates = [row for row in candidates if occurrence_counts[row[0]] == 1]
    # Remove each held-out sentence that is a near-duplicate of a sentence in another split.
    for split, other_splits in (("dev", {"train"}), ("test", {"train", "dev"})):
        texts = [text for text, _, row_split in candidates if row_split == split]
        references = [text for text, _, row_split in candidates if row_split in other_splits]
        overlapping_texts = set(compress(texts, find_overlapping_texts(texts, references)))
        candidates = [row for row in candidates if row[0] not in overlapping_texts]
    rows: dict[str, list[dict[str, str]]] = {split: [] for split in _ROWS_PER_LABEL}
    domain_sentences = []
    row_counts = Counter[tuple[str, str]]()
    for text, label, split in sorted(candidates, key=lambda row: _hash_text(row[0])):
        if row_counts[split, label] < _ROWS_PER_LABEL[split]:
            row_counts[split, label] += 1
            rows[split].append({"text": text, "label": label})
        elif split == "train":
            domain_sentences.append(text)
    return rows, domain_sentences
