"""Reads the user's files into a task, and into corpora that are decontaminated of evaluation text."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from lit_adapt.config.learners import SPAN_TYPES
from lit_adapt.config.schema import Config, TaskConfig
from lit_adapt.datasets.choices import flatten_questions, list_option_letters, read_choice_split
from lit_adapt.datasets.corpus import Corpus, CorpusFile, normalize_text
from lit_adapt.datasets.decontamination import NgramIndex, digest_texts
from lit_adapt.datasets.folds import add_folds
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.split_files import read_span_split, read_split
from lit_adapt.datasets.task import Task, add_declared_labels, check_labels, make_task, make_unlabelled_task
from lit_adapt.errors import UserError, abbreviate_text
from lit_adapt.formats.files import expand_patterns, expand_user_path, require_path
from lit_adapt.formats.in_memory import IN_MEMORY_DIRECTORY
from lit_adapt.formats.spans.records import SpanOptions
from lit_adapt.pipeline.debugging import MAX_DEBUG_TEXTS, shrink_task
from lit_adapt.pipeline.file_cache import FileCache


def read_splits(settings: TaskConfig) -> dict[str, Split]:
    """Return the splits that `settings` names, as they are in their files."""
    file_names = {"train": settings.train, "dev": settings.dev, "test": settings.test}
    if any(file_names.values()) and not settings.is_configured:
        raise UserError(
            "task.dev and task.test need training rows too. Set task.train=FILE, task.labels or task.shots=0."
        )
    splits = {
        split: read_split_file(settings, name, f"task.{split}") for split, name in file_names.items() if name
    }
    reference_split = next(iter(splits.values()), None)
    return {
        name: split.align_labels(reference_split)
        if reference_split and split is not reference_split
        else split
        for name, split in splits.items()
    }


def read_split_file(settings: TaskConfig, name: str, setting: str) -> Split:
    """Return the split in the file `name`, which is the value of `setting`, read as `settings` specify."""
    path = require_path(name, setting)
    if settings.type in SPAN_TYPES:
        options = SpanOptions(settings.text, settings.label, settings.offsets, settings.tags)
        return read_span_split(path, options, settings.type)
    if settings.type == "multiple_choice":
        return read_choice_split(path, settings.text, settings.label, settings.answer_format)
    return read_split(
        path,
        settings.text,
        settings.label,
        settings.type,
        label_columns=settings.label_columns,
        separator=settings.separator,
        declared_labels=settings.labels,
    )


def list_split_texts(split: Split) -> list[str]:
    """Return the normalised, non-blank texts of `split`."""
    if split.type == "multiple_choice":
        # Unrelated rows share questions and options, such as "Why?" and "yes".
        return list(dict.fromkeys(split.passages))
    texts = [normalize_text(text) for row in split.texts for text in row if text.strip()]
    return list(dict.fromkeys(texts)) if split.type == "qa" else texts  # many questions share a context


def list_evaluation_texts(task: Task) -> list[str]:
    """Return the texts of the dev and test splits of `task`, and for `seq2seq` their references."""
    splits = [*filter(None, (task.dev, task.test)), *task.more_tests.values()]
    references = [text for split in splits if split.type == "seq2seq" for row in split.labels for text in row]
    return [text for split in splits for text in list_split_texts(split)] + references


class Inputs:
    """The data that `config` names. Each property is read on first use."""

    def __init__(self, config: Config, file_cache: FileCache) -> None:
        self.config = config
        self.file_cache = file_cache

    @cached_property
    def task(self) -> Task | None:
        settings = self.config.task
        splits = read_splits(settings)
        if not settings.is_configured:
            return None
        train, dev, test = map(splits.get, ("train", "dev", "test"))
        if settings.labels and not splits:
            if settings.more_tests:
                raise UserError("task.more_tests needs a main test split. Set task.test=FILE.")
            return make_unlabelled_task(settings.labels, settings.type)
        shots = settings.shots if train else 0
        dev = train if settings.folds else dev
        task = make_task(train, dev, test, settings.dev_fraction, shots, settings.descriptions)
        if settings.labels:
            task = add_declared_labels(task, settings.labels)
        extra_tests = {
            name: read_split_file(settings, file, f"task.more_tests.{name}").align_labels(
                train or task.scored_split
            )
            for name, file in settings.more_tests.items()
        }
        if settings.type != "ner":  # other domains have different entity types
            check_labels(train or task.scored_split, list(extra_tests.values()))
        if settings.type == "multiple_choice":
            task = replace(task, labels=list_option_letters(splits.values()))
        task = replace(task, more_tests=extra_tests)
        task = shrink_task(task) if self.config.debug else task
        return add_folds(task, settings.folds) if settings.folds else task

    @cached_property
    def training_texts(self) -> list[str]:
        return list_split_texts(self.task.train) if self.task else []

    @cached_property
    def evaluation_texts(self) -> list[str]:
        return list_evaluation_texts(self.task) if self.task else []

    @cached_property
    def exclusions(self) -> NgramIndex | None:
        """The index of all text that is excluded from adaptation, or None if there is no such text."""
        # Every cell counts, as these files' columns may have any names.
        files = self._read_files(self.config.domain.exclude, "domain.exclude", (), "", None, None)
        if not (texts := self.evaluation_texts) and not files:
            return None
        return NgramIndex(
            lambda: chain(texts, (text for file in files for _, text in file)),
            digest_texts([digest_texts(texts), *(file.digest for file in files)]),
        )

    def read_files(
        self,
        patterns: Sequence[str],
        setting: str,
        columns: Sequence[str],
        columns_setting: str,
        language: str | None = None,
    ) -> list[CorpusFile]:
        """Return the decontaminated files that match `patterns`, the value of `setting`.

        `columns`, the value of `columns_setting`, hold the text. With `language`, it is split into sentences.
        """
        return self._read_files(patterns, setting, columns, columns_setting, language, self.exclusions)

    def _read_files(
        self,
        patterns: Sequence[str],
        setting: str,
        columns: Sequence[str],
        columns_setting: str,
        language: str | None,
        exclusions: NgramIndex | None,
    ) -> list[CorpusFile]:
        limit = MAX_DEBUG_TEXTS if self.config.debug else None
        paths = expand_patterns(patterns, setting)
        if setting == "task.unlabelled" and self.config.task.type == "multiple_choice":
            directory = expand_user_path(self.config.cache_dir).resolve() / IN_MEMORY_DIRECTORY
            paths = [flatten_questions(path, columns, directory) for path in paths]
        files = [
            self.file_cache.read_corpus_file(
                path, columns, f"{columns_setting}=", limit, language, exclusions
            )
            for path in paths
        ]
        if files and not any(file.num_texts for file in files):
            raise UserError(
                f"{setting}: {abbreviate_text(', '.join(patterns))} is empty. Give files that hold text."
            )
        # By content, so that renaming files does not change the corpus.
        return sorted(files, key=lambda file: file.digest)

    def make_corpus(self, step: str, texts: Sequence[str] = (), files: Sequence[CorpusFile] = ()) -> Corpus:
        """Return the decontaminated corpus of `texts` and `files`, or raise if `step` has no text left."""
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        matches = self.file_cache.find_matches(texts, self.exclusions) if texts and self.exclusions else []
        corpus = Corpus(texts, files, matches)
        if corpus.contaminated_text_count >= corpus.num_texts and next(iter(corpus), None) is None:
            raise UserError(
                f"{step} has no text left: all of it is also in dev, test or domain.exclude, which stay out "
                "of adaptation. Give it other text, or evaluate on other rows."
            )
        return corpus
