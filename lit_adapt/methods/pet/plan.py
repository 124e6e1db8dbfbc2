"""Plans `zero_shot`, `pet` and `ipet`."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lit_adapt.config.schema import Config
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.methods.classification.plan import has_unlabelled_rows, plan_unlabelled_sample
from lit_adapt.methods.pet.arguments import (
    VERBALIZER_FILE,
    DistillationArguments,
    MemberArguments,
    PatternArguments,
    VerbalizerSearchArguments,
    ZeroShotArguments,
)
from lit_adapt.methods.pet.config import IPETStep, PETStep, PromptStep
from lit_adapt.methods.pet.patterns import (
    Verbalizer,
    are_labels_words,
    make_default_patterns,
    make_verbalizer,
    parse_pattern,
)
from lit_adapt.pipeline.chain import Chain, Planner, format_training_size
from lit_adapt.pipeline.learners import add_evaluation_stages, get_learner_fields
from lit_adapt.pipeline.stage import Output, Stage, compute_digest
from lit_adapt.registry import Method, StepDefinition

_CALIBRATION_SAMPLE_SIZE = 200
_INITIAL_EXAMPLE_COUNT = 10  # the size of iPET's first training set if there are no labels
_FINAL_EXAMPLE_COUNT = 1000


class _PromptSource(NamedTuple):
    pattern: str
    verbalizer: Verbalizer | Output


def plan_zero_shot(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by a predictor that averages the calibrated patterns of `step`."""
    config = planner.config
    unlabelled = None
    if config.steps[step].calibrate and (config.task.unlabelled or planner.get_task(step).train):
        unlabelled = Output(plan_unlabelled_sample(planner, step, _CALIBRATION_SAMPLE_SIZE, None))
    prompts = _parse_prompts(planner, step)
    members = _plan_patterns(planner, chain, step, prompts, None, unlabelled, _CALIBRATION_SAMPLE_SIZE)
    arguments = ZeroShotArguments(
        model=planner.get_model(chain), members=members, text_columns=config.task.text
    )
    stage = Stage(chain.name, step, arguments, f"{len(members)} patterns")
    return add_evaluation_stages(planner, chain, stage, "gpu")


def plan_pet(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the ensemble and the student of `step`, which is like `pet` or `ipet`."""
    config = planner.config
    settings: PETStep = config.steps[step]
    task = planner.get_task(step)
    chain = replace(chain, is_seeded=True)
    search_method = settings.search
    # Labels such as 0 and 1 cannot be their own label words.
    if not (search_method or settings.list_verbalizers() or are_labels_words(task.labels)):
        search_method = None if task.shots == 0 else "petal"
    prompts = _parse_prompts(planner, step, is_searched=bool(search_method))
    is_iterative = isinstance(settings, IPETStep)
    train = task.sample_few_shot(chain.seed) if is_iterative else planner.get_train_split(chain, step)
    if not has_unlabelled_rows(planner, step, train):
        raise UserError(f"{step} needs unlabelled text. Set task.unlabelled=FILES, or a lower task.shots.")
    unlabelled = Output(plan_unlabelled_sample(planner, step, settings.unlabelled, train))
    searched_verbalizer = None
    if search_method:
        searched_verbalizer = _plan_search(planner, chain, step, search_method, prompts, train, unlabelled)
        prompts = [prompt._replace(verbalizer=searched_verbalizer) for prompt in prompts]
    arguments = DistillationArguments(
        model=planner.get_model(chain),
        members=_plan_ensemble(planner, chain, step, prompts, train, unlabelled),
        weighting=settings.weighting,
        unlabelled=unlabelled,
        searched_verbalizer=searched_verbalizer,
        settings=replace(settings.student, max_length=settings.student.max_length or settings.max_length),
        seed=chain.seed,
        trainer=config.trainer,
        **get_learner_fields(planner, step),
    )
    row_count = unlabelled.stage.text_count or 1
    size_description = format_training_size(settings.student, row_count, exact=True)
    student = Stage(chain.name, step, arguments, size_description, "ranks", row_count)
    return add_evaluation_stages(planner, chain, student, "gpu")


def _parse_prompts(planner: Planner, step: str, *, is_searched: bool = False) -> list[_PromptSource]:
    """Return the validated patterns of `step` with their verbalizers."""
    settings: PromptStep = planner.config.steps[step]
    columns = planner.config.task.text
    labels = planner.get_task(step).labels
    prompts = []
    try:
        if is_searched and settings.list_verbalizers():
            raise UserError("search would replace the verbalizer. Set one of them to null.")
        for entry in settings.patterns or make_default_patterns(columns):
            entry = entry if isinstance(entry, Mapping) else {"pattern": entry}
            if not isinstance(entry.get("pattern"), str) or entry.keys() - {"pattern", "verbalizer"}:
                raise UserError(
                    f"{dict(entry)} is not a pattern. "
                    f"Write one in quotes, or as {{pattern: ..., verbalizer: ...}}."
                )
            parse_pattern(entry["pattern"], columns)
            source = entry.get("verbalizer", settings.verbalizer)
            if source is None and not is_searched and not are_labels_words(labels):
                raise UserError(f"The labels {', '.join(labels[:20])} are not words. Set a verbalizer.")
            prompts.append(_PromptSource(entry["pattern"], make_verbalizer(source, labels)))
    except UserError as error:
        raise UserError(f"steps.{step}: {error}") from None
    return prompts


def _get_cloze_fields(planner: Planner, chain: Chain, step: str) -> dict[str, Any]:
    """Return the values for a `ClozeArguments`."""
    return {
        "model": planner.get_model(chain),
        "labels": planner.get_task(step).labels,
        "text_columns": planner.config.task.text,
        "max_length": planner.config.steps[step].max_length,
        "trainer": planner.config.trainer,
    }


def _plan_search(
    planner: Planner,
    chain: Chain,
    step: str,
    method: str,
    prompts: list[_PromptSource],
    train: Split,
    unlabelled: Output,
) -> Output:
    """Return the verbalizer file that `method` finds for all of `prompts`."""
    if not train:
        raise UserError(f"steps.{step}.search needs labelled rows. Increase task.shots, or set a verbalizer.")
    arguments = VerbalizerSearchArguments(
        method=method,
        patterns=list(dict.fromkeys(prompt.pattern for prompt in prompts)),
        words_per_label=planner.config.steps[step].words_per_label,
        train=train,
        unlabelled=unlabelled,
        seed=chain.seed,
        **_get_cloze_fields(planner, chain, step),
    )
    stage = Stage(f"{chain.name} verbalizer", step, arguments, f"{method} on {len(train):,} rows", "gpu")
    return Output(stage, VERBALIZER_FILE)


def _plan_patterns(
    planner: Planner,
    chain: Chain,
    step: str,
    prompts: list[_PromptSource],
    train: Split | None,
    unlabelled: Output | None,
    max_rows: int,
) -> list[Output]:
    """Return a zero-shot scoring stage for each of `prompts`, on `train` and `max_rows` of `unlabelled`."""
    size_description = f"at most {max_rows + len(train or ()):,} rows"
    outputs = []
    for index, prompt in enumerate(prompts):
        arguments = PatternArguments(
            pattern=prompt.pattern,
            verbalizer=prompt.verbalizer,
            train=train,
            unlabelled=unlabelled,
            max_rows=max_rows,
            calibrate=planner.config.steps[step].calibrate,
            **_get_cloze_fields(planner, chain, step),
        )
        outputs.append(
            Output(Stage(f"{chain.name} pattern {index + 1}", step, arguments, size_description, "gpu"))
        )
    return outputs


def _plan_ensemble(
    planner: Planner, chain: Chain, step: str, prompts: list[_PromptSource], train: Split, unlabelled: Output
) -> list[Output]:
    """Return the members of the last generation. iPET's first generation is PET's ensemble."""
    settings: PETStep = planner.config.steps[step]
    # With no labels, the zero-shot patterns are the first generation, so they score every row.
    max_rows = _CALIBRATION_SAMPLE_SIZE * settings.calibrate if train else settings.unlabelled
    pattern_stages = _plan_patterns(planner, chain, step, prompts, train or None, unlabelled, max_rows)
    member_indices = range(len(prompts) * settings.repetitions)

    def plan_member(generation: int, member_index: int, **pseudo_label_arguments: Any) -> Output:
        repetition, prompt_index = divmod(member_index, len(prompts))
        arguments = MemberArguments(
            model=planner.get_model(chain),
            pattern_stage=pattern_stages[prompt_index],
            train=train,
            unlabelled=unlabelled,
            settings=settings,
            # Derived from the pattern's text, not its index, so adding a pattern retrains no other member.
            seed=_derive_seed(chain.seed, generation, prompts[prompt_index].pattern, repetition),
            trainer=planner.config.trainer,
            **pseudo_label_arguments,
        )
        name = f"{chain.name} {f'generation {generation} ' if generation else ''}member {member_index + 1}"
        row_count = len(train) + sum(arguments.quotas or ())
        size_description = format_training_size(settings, row_count, exact=True)
        return Output(Stage(name, step, arguments, size_description, "ranks", row_count))

    members = (
        [plan_member(0, index) for index in member_indices]
        if train
        else pattern_stages * settings.repetitions
    )
    if not isinstance(settings, IPETStep):
        return members
    labels = planner.get_task(step).labels
    schedule = _iterate_quotas(settings, train, labels, unlabelled.stage.text_count or 1)
    for generation, quotas in enumerate(schedule, start=1):
        rng = random.Random(_derive_seed(chain.seed, generation))
        members = [
            plan_member(
                generation,
                index,
                peers=_sample_peers(members, index, settings.peer_share, rng),
                weighting=settings.weighting,
                quotas=quotas,
                top_confidence_only=generation == 1 and not train,
            )
            for index in member_indices
        ]
    return members


def _iterate_quotas(
    settings: IPETStep, train: Split, labels: list[str], unlabelled_count: int
) -> Iterator[list[int]]:
    """Yield, for each generation, the number of pseudo-labelled examples of each label to add to `train`."""
    label_counts = Counter(train.labels)
    gold_counts = [label_counts[label] for label in labels]
    if train:
        target_counts = [settings.growth * gold_count for gold_count in gold_counts]
    else:
        target_counts = [
            max(1, (_INITIAL_EXAMPLE_COUNT + index) // len(labels)) for index in range(len(labels))
        ]
    generation = 1
    while True:
        yield [
            min(target_count - gold_count, unlabelled_count)
            for target_count, gold_count in zip(target_counts, gold_counts, strict=True)
        ]
        is_at_limit = (
            sum(target_counts) >= _FINAL_EXAMPLE_COUNT
            or settings.growth * sum(target_counts) > unlabelled_count / 2
        )
        if generation == settings.generations or (is_at_limit and not settings.generations):
            return
        target_counts = [settings.growth * target_count for target_count in target_counts]
        generation += 1


def _sample_peers(
    members: list[Output], member_index: int, fraction: float, rng: random.Random
) -> list[Output]:
    """Return `fraction` of the other `members`, and at least one. A single member is its own peer."""
    other_indices = [index for index in range(len(members)) if index != member_index] or [member_index]
    peer_indices = rng.sample(other_indices, max(1, round(fraction * len(other_indices))))
    return [members[index] for index in sorted(peer_indices)]


def _derive_seed(*seed_components: Any) -> int:
    """Return a 32-bit seed that is determined by `seed_components`."""
    return int(compute_digest(seed_components)[:8], 16)


def _has_unlabelled_text(config: Config, step: str) -> bool:
    """Return whether `config` has `task.unlabelled`, or training rows that `task.shots` leaves unlabelled."""
    return bool(config.task.unlabelled or (config.task.train and config.task.shots is not None))


METHOD = Method(
    steps={
        "pet": StepDefinition(
            PETStep(),
            plan_pet,
            is_applicable=_has_unlabelled_text,
            description="a classifier trained on text labelled by fill-in-the-blank prompts",
        ),
        "ipet": StepDefinition(
            IPETStep(),
            plan_pet,
            is_applicable=_has_unlabelled_text,
            inherits_from="pet",
            description="a classifier trained on text labelled by prompts, over several generations",
        ),
        "zero_shot": StepDefinition(
            PromptStep(),
            plan_zero_shot,
            inherits_from="pet",
            description="fill-in-the-blank prompts, with no training on labels",
        ),
    },
    predictors={"zero_shot": "lit_adapt.methods.pet.predictor:ZeroShotPredictor"},
)
