"""The schema of `results.json`.

The records are TypedDicts, so the same objects are type-checked here, serialized as JSON and returned
to users. A key is `NotRequired` if it depends on the run, or if a file of release 0.1.0 may lack it.
"""

from typing import Any, Literal, NotRequired, TypedDict

RESULTS_FORMAT = 1

Verdict = Literal["better", "worse", "unclear"]


class ScoreSummary(TypedDict):
    """One score per seed, with their mean and sample standard deviation."""

    scores: list[float]
    mean: float | None
    std: float | None


class Resolution(TypedDict):
    """The sample sizes that would give an `unclear` comparison a verdict."""

    difference: float
    """The absolute difference that `seeds` and `rows` would detect."""
    seeds: int | None
    """With the present rows. None if no practical number of seeds suffices."""
    rows: int | None
    """With the present seeds. None if no practical number of rows suffices."""
    both: list[int] | None
    """Seeds and rows that suffice together, if neither does alone."""


class Comparison(TypedDict):
    """An arm's difference from the reference arm, with its 95% confidence interval."""

    delta: float | None
    interval: list[float] | None
    verdict: Verdict | None
    resolution: NotRequired[Resolution]


class EntityTypeScores(TypedDict):
    """The gold count of one entity type, and its scores averaged over seeds."""

    gold: int
    precision: float
    recall: float
    f1: float


class SweepTrial(TypedDict):
    """One point of a step's hyperparameter grid."""

    step: str
    settings: dict[str, Any]
    seeds: list[int]
    dev_scores: list[float]
    dev_mean: float | None
    """Over its own seeds, of which a stopped trial has fewer."""
    status: Literal["selected", "finished", "stopped", "failed"]
    seconds: float


class Sweep(TypedDict):
    """An arm's hyperparameter search."""

    selected: dict[str, Any]
    trials: list[SweepTrial]


class SelfTraining(TypedDict):
    """The teachers and students of a self-training arm. Lists are by seed."""

    exported: list[Literal["student", "teacher"]]
    student_dev_scores: list[float | None]
    teacher_dev_scores: list[float | None]
    ensemble_score: float | None
    """On the scored split, averaged over the arm's ensembles. None if the teacher is a file of labels."""
    ensemble_dev_score: float | None


class Calibration(TypedDict):
    """The quality of an arm's confidence on the scored split, averaged over seeds."""

    error: float
    """The expected calibration error."""
    error_before: float | None
    """The same without temperature scaling. None if no temperature was fitted."""
    coverage: list[float]
    """Fractions of the rows, taken in order of decreasing confidence."""
    accuracy: list[float]
    """On each of those fractions."""


class StepRecord(TypedDict):
    """One step of an arm."""

    name: str
    description: str
    size: str
    """The amount of work, as `plan` prints it."""


class ArmResult(TypedDict, total=False):
    """One arm. If nothing was scored, it has only the keys up to `steps`."""

    seeds: list[int]
    models: list[str]
    model: str | None
    seed: int
    base_model: str | None
    steps: list[StepRecord]
    scores: list[float]
    mean: float | None
    std: float | None
    delta: float | None
    interval: list[float] | None
    verdict: Verdict | None
    resolution: Resolution
    dev_scores: list[float | None]
    means: dict[str, float | None]
    without_repeats: ScoreSummary
    types: dict[str, EntityTypeScores]
    more_tests: dict[str, float | None]
    predictions: list[str]
    collapsed: list[int]
    deterministic: bool
    seconds: float
    published: str
    calibration: Calibration
    sweep: Sweep
    self_training: SelfTraining
    shared_variance: list[Literal["adaptation", "teachers"]]
    """The training that the arm's seeds share, whose variance its intervals count."""


class StageRecord(TypedDict, total=False):
    """A finished stage with its summary. A stage kind may add other keys, which no report reads."""

    name: str
    step: str
    reused: bool
    seconds: float
    dir: str
    curve: list[list[float]]
    # Training.
    updates: int
    tokens: int
    train_seconds: float
    dev_score: float | None
    validations: list[dict[str, float]]
    truncated: dict[str, int]
    targets_truncated: int
    unlocated_answers: int
    unlabelled: int
    # Continued pretraining.
    loss_before: float | None
    loss_after: float | None
    perplexity_before: float
    perplexity_after: float
    # Vocabulary extension.
    new_words: int
    tokens_saved: float
    words: list[str]
    # Data selection and generation.
    selected: int
    pool: int
    generated: int
    kept: int
    with_spans: int
    # Topic models and prompts.
    topics: list[str]
    verbalizer: dict[str, list[str]]
    patterns: list[dict[str, Any]]


class TaskRecord(TypedDict):
    """The labelled data."""

    type: str
    labels: list[str]
    rows: dict[str, int]
    nested: int
    shots: int | None
    dev_is_from_train: bool
    repeats_of_train: int
    repeats_of_dev: NotRequired[int]
    seen_rows: NotRequired[int]
    more_tests_seen: NotRequired[dict[str, int]]
    train_digest: NotRequired[str]
    folds: NotRequired[int]
    """With cross-validation, dev is all of train, and each row is predicted by a model not trained on it."""
    refit: NotRequired[bool]


class CorpusRecord(TypedDict):
    """The unlabelled text of one step."""

    texts: int
    digest: NotRequired[str]
    evaluation_texts_removed: int
    per_seed: bool | None


class SnapshotCurve(TypedDict):
    """Dev scores against the number of adaptation tokens. `dev_scores` is indexed by point, then seed."""

    arm: str
    step: str
    tokens: list[int]
    dev_scores: list[list[float]]


class Failure(TypedDict):
    """A failed stage and its error message."""

    stage: str
    error: str


class Results(TypedDict):
    """The content of `results.json`. The first of `arms` is the reference arm."""

    format: int
    metric: str | None
    split: str | None
    best: str | None
    arms: dict[str, ArmResult]
    task: NotRequired[TaskRecord]
    snapshots: NotRequired[list[SnapshotCurve]]
    corpora: dict[str, CorpusRecord]
    stages: list[StageRecord]
    failures: list[Failure]
    key: str
    debug: bool
    run_dir: str
    run_dir_setting: NotRequired[str | None]
    versions: dict[str, str]
    differs: NotRequired[bool]
    """Set only in an overview: whether the run's settings differ from the last command's."""


def get_row_counts(task: TaskRecord) -> dict[str, int]:
    """Return the size of each split of `task`, without a dev split that only repeats train."""
    return {
        split: row_count for split, row_count in task["rows"].items() if split != "dev" or "folds" not in task
    }
