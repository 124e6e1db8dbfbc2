"""The corpora that steps train on. Each function is a `CorpusReader`, and names `step` in its errors."""

from lit_adapt.datasets.corpus import Corpus
from lit_adapt.errors import UserError
from lit_adapt.pipeline.chain import Planner


def require_files(patterns: list[str], step: str, setting: str) -> list[str]:
    """Return `patterns`, the value of `setting`, or raise a `UserError` if it is empty."""
    if not patterns:
        raise UserError(f"{step} has no text to train on. Set {setting}=FILES.")
    return patterns


def read_domain_corpus(planner: Planner, step: str) -> Corpus:
    """Return the texts of `domain.files`."""
    domain = planner.config.domain
    patterns = require_files(domain.files, step, "domain.files")
    files = planner.inputs.read_files(
        patterns, "domain.files", domain.text, "domain.text", domain.sentence_language
    )
    return planner.inputs.make_corpus(step, files=files)


def read_task_corpus(planner: Planner, step: str) -> Corpus:
    """Return the non-blank texts of the training split."""
    if not planner.inputs.training_texts:
        raise UserError(f"{step} needs the task's texts. Set task.train=FILE.")
    return planner.inputs.make_corpus(step, planner.inputs.training_texts)


def read_training_rows(planner: Planner, step: str) -> Corpus:
    """Return the training split's cells, including blank ones, so that pairs can be reassembled."""
    rows = planner.get_task(step).train.texts
    return planner.inputs.make_corpus(step, [text.strip() for row in rows for text in row])


def read_training_contexts(planner: Planner, step: str) -> Corpus:
    """Return the distinct contexts of the training split, without their questions."""
    read_task_corpus(planner, step)  # raises if there is no training text
    rows = planner.get_task(step).train.texts
    return planner.inputs.make_corpus(step, list(dict.fromkeys(row[-1] for row in rows)))


def read_unlabelled_corpus(planner: Planner, step: str) -> Corpus:
    """Return the texts of `task.unlabelled`."""
    task = planner.config.task
    patterns = require_files(task.unlabelled, step, "task.unlabelled")
    files = planner.inputs.read_files(patterns, "task.unlabelled", task.unlabelled_columns, "task.text")
    return planner.inputs.make_corpus(step, files=files)
