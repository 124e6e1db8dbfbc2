"""The settings of a comparison."""

from dataclasses import dataclass, field
from typing import Any

from lit_adapt.config.cluster import SlurmConfig, WandbConfig
from lit_adapt.config.learners import SPAN_TYPES
from lit_adapt.config.steps import require, require_one_of, require_positive
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.formats.choices import ANSWER_FORMATS, CHOICE_COLUMNS
from lit_adapt.formats.spans.offsets import CONVENTIONS
from lit_adapt.metrics.scores import METRICS

_TASK_TYPE_BY_SETTING = {
    "label_columns": "multilabel",
    "separator": "multilabel",
    "prefix": "seq2seq",
    "descriptions": "ner",
    "tags": "ner",
    "answer_format": "multiple_choice",
}
_COLUMNS_BY_TYPE: dict[str, dict] = {
    "ner": {"label": "entities"},
    "qa": {"text": ["question", "context"], "label": "answers"},
    "multiple_choice": {"text": list(CHOICE_COLUMNS), "label": "answer"},
}


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """The labelled data (`task.*`)."""

    type: str = "classification"
    """Or `multilabel`, `regression`, `seq2seq`, `ner`, `qa`, `multiple_choice`."""
    train: str | None = None
    """A labelled file. In Python, every data setting also takes [data in memory](data.md#data-in-memory)."""
    dev: str | None = None
    """Default: a stratified sample of `train`, the same for all arms and seeds."""
    test: str | None = None
    """Without it, scores are dev scores."""
    more_tests: Any = field(default_factory=dict)
    """Further test files by name, from other domains. Every arm is scored on each."""
    text: list[str] = field(default_factory=lambda: ["text"])
    """One column, or two for pairs: names, or 0-based positions in a file with no header. For `qa` the
    default is `[question, context]`, and for `multiple_choice` `[passage, question, options]`."""
    label: str = "label"
    """The label column. The default is `entities` for `ner`, and `answers` for `qa`. In a CoNLL file, the
    0-based index of the tag column."""
    labels: list[str] = field(default_factory=list)
    """The label set, for `classification` and `multilabel`. Any other label in a file is an error. `NA`,
    `NULL` and similar values are labels only if they are listed. Default: the labels in `train`. With
    it, `zero_shot`, `ipet` and `self_train` with `teacher_labels` need no labelled file."""
    label_columns: list[str] = field(default_factory=list)
    """For `multilabel`, instead of `label`: one column of 0s and 1s for each label."""
    separator: str | None = None
    """For `multilabel`: the delimiter between a cell's labels. Default: whichever of `|;,` the file has."""
    prefix: str = ""
    """For `seq2seq`: an instruction to put before each text."""
    max_target_length: int = 128
    """For `seq2seq`: the maximum number of target tokens, in training and generation."""
    beams: int = 1
    """For `seq2seq`: the beam width."""
    descriptions: Any = field(default_factory=dict)
    """For `ner`: the query for each type. Default: its name."""
    tags: list[str] = field(default_factory=list)
    """For `ner`, if a file has numbers in place of tags: the tags' names, in the order of their ids."""
    answer_format: str | None = None
    """For `multiple_choice`: an answer is an option's `text`, `letter`, `index` (from 0) or `number` (from
    1). Default: the one that fits each file."""
    offsets: str | None = None
    """For `ner` and `qa`: what offsets count, as listed under [Offsets](spans.md#offsets). Default:
    `characters`, and a file that seems to count anything else is refused."""
    unlabelled: list[str] = field(default_factory=list)
    """Paths or globs of more text from the task's own source, for `curated`, `word2vec`, `vampire` and the
    few-shot learners."""
    metric: str = "macro_f1"
    """It chooses weights on dev and is the reported score. Each type has its own default."""
    calibrate: bool = True
    """For `classification` and `multilabel`: fit the exported model's temperature, and its thresholds, on
    dev. See [Calibration](deployment.md#calibration)."""
    dev_fraction: float | None = None
    """The fraction of each label that is held out when there is no dev file. Default: 0.15, or 0 for few-shot
    runs. With 0, the last weights are kept."""
    folds: int | None = None
    """Cross-validate with this many folds instead of holding out a dev split, for a small `train`. See
    [Cross-validation](results.md#cross-validation)."""
    refit: bool = True
    """With `folds`: export a model that is trained on all of `train`. Otherwise, the first fold's."""
    shots: int | None = None
    """Labelled rows per class, or for `ner` per entity type, that each seed draws from `train`. No dev split
    is then held out. Other types take only 0, which needs no `train`."""

    @property
    def is_configured(self) -> bool:
        """Whether there is a task to learn."""
        return bool(self.train or self.labels) or self.shots == 0

    @property
    def unlabelled_columns(self) -> list[str]:
        """The text columns of `unlabelled`. For `qa` they exclude the question."""
        return self.text[1:] if self.type == "qa" else self.text

    def get_implied_defaults(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults that change because of `overrides`."""
        if (task_type := overrides.get("type")) not in METRICS:
            return {}
        return {"metric": next(iter(METRICS[task_type])), **_COLUMNS_BY_TYPE.get(task_type, {})}

    def __post_init__(self) -> None:
        require_one_of(self, "type", *METRICS)
        for name, task_type in _TASK_TYPE_BY_SETTING.items():
            require(
                self,
                name,
                self.type == task_type or not getattr(self, name),
                f"unset, or task.type={task_type}",
            )
        require(
            self,
            "shots",
            not self.shots or self.type in ("classification", "ner"),
            "0 or unset, as it counts per class",
        )
        for name in ("descriptions", "more_tests"):
            mapping = getattr(self, name)
            is_valid = isinstance(mapping, dict) and all(
                isinstance(value, str) and value.strip() for value in mapping.values()
            )
            require(self, name, is_valid, "like {NAME: text}")
        require(self, "offsets", self.type in SPAN_TYPES or not self.offsets, "unset, or task.type=ner or qa")
        require_offsets(self)
        if self.type in ("ner", "qa"):
            require(
                self, "text", len(self.text) == 1 + (self.type == "qa"), "one column for ner, and two for qa"
            )
        has_label_set = self.type in ("classification", "multilabel")
        require(
            self,
            "labels",
            has_label_set or not self.labels,
            "unset, or task.type=classification or multilabel",
        )
        require(self, "labels", len(set(self.labels)) == len(self.labels), "free of duplicates")
        require(self, "labels", bool(self.train) or len(self.labels) != 1, "at least two labels")
        require(self, "shots", bool(self.train) or not (self.shots and self.labels), "0 without task.train")
        require_positive(self, "max_target_length", "beams")
        require(self, "separator", self.separator != "", "at least one character")
        if self.type == "multiple_choice":
            require(self, "text", len(self.text) == 3, "three columns: the passage, question and options")
        else:
            require(self, "text", len(self.text) in (1, 2), "one column, or two for pairs")
        if self.answer_format is not None:
            require_one_of(self, "answer_format", *ANSWER_FORMATS)
        require(self, "label", self.label not in self.text, "another column than the text")
        require_one_of(self, "metric", *METRICS[self.type])
        require(self, "dev_fraction", 0 <= (self.dev_fraction or 0) < 1, "at least 0 and below 1")
        require(self, "shots", self.shots is None or self.shots >= 0, "at least 0")
        if self.folds is not None:
            require(self, "folds", self.folds >= 2, "at least 2")
            for name in ("dev", "dev_fraction"):
                require(
                    self, name, not getattr(self, name), "unset with task.folds, which replaces the dev split"
                )
            require(self, "shots", self.shots is None, "unset with task.folds, which uses every labelled row")
            require(self, "folds", bool(self.train) or not self.labels, "unset without task.train")


@dataclass(frozen=True, kw_only=True)
class DomainConfig:
    """The unlabelled domain text (`domain.*`)."""

    files: list[str] = field(default_factory=list)
    """Paths or globs of domain text, for `dapt`, selections and `word2vec`."""
    text: list[str] = field(default_factory=lambda: ["text"])
    """The text columns of files that are not plain text."""
    exclude: list[str] = field(default_factory=list)
    """Files whose texts stay out of adaptation, as dev and test do."""
    split_sentences: bool = False
    """Treat each sentence of `files` as a text."""
    language: str = "en"
    """The language whose punctuation and abbreviations `split_sentences` follows."""
    pool: int | None = None
    """Selections and VAMPIRE see at most this many unlabelled texts, drawn at random. Default: all."""

    def __post_init__(self) -> None:
        require_positive(self, "pool")

    @property
    def sentence_language(self) -> str | None:
        return self.language if self.split_sentences else None


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that a comparison needs."""

    model: str = "FacebookAI/roberta-base"
    """Hub name or directory."""
    task: TaskConfig = field(default_factory=TaskConfig)
    domain: DomainConfig = field(default_factory=DomainConfig)
    data_dir: str | None = None
    """Where relative paths to data start, but not those to models or verbalizers. It may be a URL if
    each file is named in full. Default: the working directory."""
    example: str | None = None
    """`scipy` writes a sample task and domain to `run_dir/data`, unless `task.train` is set."""
    arms: list[str] = field(default_factory=list)
    """What to compare. The first is the reference. Default: `base` and `tapt` with a task, and `dapt` with
    domain files."""
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    """Each arm is fine-tuned once per seed."""
    steps: dict[str, Any] = field(default_factory=dict)
    """Each step's settings, by its name."""
    published: Any = field(default_factory=dict)
    """Others' scores by arm, such as `{base: 81.9 ± 1.0}`, to show beside ours."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    site: str | None = None
    """A file of cluster settings, or the name of one in `conf/sites`. It applies after the recipe."""
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    debug: bool = False
    """Run every stage on a few batches, without touching the cache."""
    run_dir: str | None = None
    """Where results go. Default: a directory under `runs/`, named after the comparison's content. Running
    into it again replaces only what lit-adapt wrote there, and moves other files aside: see results.md."""
    cache_dir: str = "runs/.cache"
    """Finished stages, shared between runs."""

    def __post_init__(self) -> None:
        require(self, "example", self.example in (None, "scipy"), "scipy or null")
        require(self, "published", isinstance(self.published, dict | None), "like {ARM: score}")
        require(self, "arms", len(set(self.arms)) == len(self.arms), "free of duplicates")
        are_distinct = 0 < len(set(self.seeds)) == len(self.seeds)
        are_in_range = all(0 <= seed < 2**32 for seed in self.seeds)
        require(
            self, "seeds", are_distinct and are_in_range, "one or more different numbers from 0 to 2^32 - 1"
        )


def require_offsets(settings: Any) -> None:
    """Check that `settings.offsets` is unset or names a convention."""
    if settings.offsets is not None:
        require_one_of(settings, "offsets", *CONVENTIONS)
