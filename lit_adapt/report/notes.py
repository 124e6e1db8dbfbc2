"""The caveats that a reader needs to interpret the report's tables, as plain text."""

from collections.abc import Iterator

from lit_adapt.report.formatting import format_score, get_metric
from lit_adapt.report.records import Results, StageRecord

DEBUG_NOTE = "This is a debug run on a few rows. Its scores are not meaningful."
_MAX_LISTED_ITEMS = 3


def build_notes(results: Results) -> list[str]:
    """Return the distinct notes on `results`, with failures first."""
    notes = [f"Failed: {failure['stage']}: {failure['error']}" for failure in results["failures"]]
    if results["debug"]:
        notes.append(DEBUG_NOTE)
    if results["metric"] is not None:
        notes += _describe_unclear_verdicts(results)
        notes += _describe_labelled_data(results)
        notes += _describe_seeds(results)
        notes += _describe_split_overlap(results)
    for step, corpus in results["corpora"].items():
        if removed_count := corpus["evaluation_texts_removed"]:
            notes.append(
                f"{step}: texts removed as matches with evaluation or excluded text: {removed_count:,}."
            )
    for stage in results["stages"]:
        notes += _describe_stage(stage)
    notes += _describe_truncation(results)
    return list(dict.fromkeys(notes))


def _describe_labelled_data(results: Results) -> Iterator[str]:
    """Yield which labels were used for training, for model selection and for scoring."""
    task = results["task"]
    if "folds" in task:
        training_rows = "all of them" if task["refit"] else "those outside the first fold"
        yield (
            f"{task['folds']}-fold cross-validation: each of the {task['rows']['train']:,} labelled rows is "
            f"predicted by a model that never saw it. The exported models are trained on {training_rows}."
        )
        if results["split"] == "dev" and any("sweep" in arm for arm in results["arms"].values()):
            yield "The same predictions selected the sweeps' settings. Give task.test for unbiased scores."
        return
    if results["split"] == "dev" and "test" in task["rows"]:
        yield (
            "Every row of task.test is also in dev, which selected the checkpoints, so these are dev scores. "
            "Give task.test other rows for a held-out score."
        )
    elif results["split"] == "dev":
        yield "These are dev scores, and dev also selected the checkpoints. Give task.test for unbiased ones."
    has_trained_learner = any("tokens" in stage and "loss_before" not in stage for stage in results["stages"])
    if task["shots"] and has_trained_learner:
        yield f"Each seed sampled {task['shots']} labelled rows per class, the same for all arms."
    elif task["shots"] is not None:
        yield "No training labels were used."
    dev_row_count = task["rows"].get("dev")
    if not dev_row_count:
        yield "No dev labels were used."
    elif task["shots"] is not None and has_trained_learner:
        yield f"{dev_row_count:,} dev labels also selected the checkpoints."
    if task["dev_is_from_train"]:
        yield f"Dev is {dev_row_count:,} rows held out from train, the same for all arms and seeds."


def _describe_seeds(results: Results) -> Iterator[str]:
    """Yield which sources of variance the intervals cover, and which seeds collapsed."""
    arms = results["arms"]
    deterministic_arms = [name for name, arm in arms.items() if arm.get("deterministic")]
    single_seed_arms = {name for name, arm in arms.items() if len(arm["scores"]) == 1}
    if len(arms) > 1 and single_seed_arms.difference(deterministic_arms):
        yield "With one seed an interval covers only the sampling of rows, and the verdict stays unclear."
    if deterministic_arms:
        yield f"Deterministic, and therefore run once: {', '.join(deterministic_arms)}."
    yield from _describe_shared_training(results)
    for name, arm in arms.items():
        if arm["collapsed"]:
            seeds = ", ".join(map(str, arm["collapsed"]))
            yield f"Collapsed: {name} gives every row the same prediction with seed {seeds}."


def _describe_shared_training(results: Results) -> Iterator[str]:
    """Yield how the intervals treat adaptation and teachers that the seeds share."""
    arms = results["arms"]
    shared_steps = [step for step, corpus in results["corpora"].items() if corpus["per_seed"] is False]
    if shared_steps:
        note = f"Adaptation ({', '.join(shared_steps)}) ran once, shared by all seeds"
        if any("adaptation" in arm.get("shared_variance", ()) for arm in arms.values()):
            yield f"{note}. Intervals allow for its variance, and per_seed=true would measure it."
        else:
            yield f"{note}; intervals exclude the variance of that run."
    if repeated_steps := [step for step, corpus in results["corpora"].items() if corpus["per_seed"]]:
        yield f"Adaptation ({', '.join(repeated_steps)}) was repeated for each seed."
    if names := [name for name, arm in arms.items() if "teachers" in arm.get("shared_variance", ())]:
        yield f"The students of {', '.join(names)} share teachers, whose variance the intervals include."


def _describe_unclear_verdicts(results: Results) -> Iterator[str]:
    """Yield the largest gain that each unclear comparison allows, and the sample size to decide it."""
    for name, arm in results["arms"].items():
        if "resolution" not in arm or not arm["interval"]:
            continue
        max_gain = max(map(get_metric(results).get_signed_score, arm["interval"]))
        resolution = arm["resolution"]
        options = []
        if resolution["seeds"]:
            options.append(f"{resolution['seeds']} seeds")
        if resolution["rows"]:
            options.append(f"{resolution['rows']:,} scored rows")
        if resolution["both"]:
            options.append("{} seeds and {:,} scored rows".format(*resolution["both"]))
        requirement = (
            f"about {' or '.join(options)}" if options else "an impractical number of seeds and rows"
        )
        if "adaptation" in arm.get("shared_variance", ()) and (resolution["seeds"] or resolution["both"]):
            requirement += ", with per_seed=true"
        yield (
            f"{name}: a gain above {format_score(results, max_gain)} is ruled out. Detecting a difference of "
            f"{format_score(results, resolution['difference'])} would take {requirement}."
        )


def _describe_split_overlap(results: Results) -> Iterator[str]:
    """Yield how many scored texts occur in other splits, and each arm's mean without them."""
    task = results["task"]
    scored_split = "test" if "test" in task["rows"] else "dev"
    overlap_counts = {"train": task["repeats_of_train"], "dev": task.get("repeats_of_dev")}
    sentences = [
        f"{overlap_count:,} of {task['rows'][scored_split]:,} {scored_split} texts are also in {other_split}."
        for other_split, overlap_count in overlap_counts.items()
        if overlap_count
    ]
    if not sentences:
        return
    means = [
        f"{name} {format_score(results, arm['without_repeats']['mean'])}"
        for name, arm in results["arms"].items()
        if "without_repeats" in arm
    ]
    if means:
        sentences.append(f"Means without them: {', '.join(means)}.")
    yield " ".join(sentences)


def _describe_stage(stage: StageRecord) -> Iterator[str]:
    """Yield a note for each optional part of the summary of `stage`."""
    name = stage["name"]
    if stage.get("loss_before", 0) is None:
        yield f"{name}: there was too little text to measure a held-out loss."
    if "selected" in stage:
        yield f"{name}: {stage['selected']:,} of {stage['pool']:,} distinct domain texts."
    if "new_words" in stage:
        examples = f", such as {', '.join(stage['words'][:_MAX_LISTED_ITEMS])}" if "words" in stage else ""
        yield (
            f"{name}: {stage['new_words']:,} new words save {stage['tokens_saved']:.1%} of the "
            f"tokens{examples}. Losses over the extended vocabulary are not comparable with other arms'."
        )
    if "generated" in stage:
        location = f", in {stage['dir']}" if "dir" in stage else ""
        yield (
            f"{name}: kept {stage['kept']:,} of {stage['generated']:,} model-generated "
            f"examples, {stage['with_spans']:,} with spans{location}."
        )
    if truncated_count := stage.get("targets_truncated"):
        yield f"Training targets were truncated to task.max_target_length: {truncated_count:,}."
    if skipped_count := stage.get("unlocated_answers"):
        yield f"Training questions skipped because no answer occurs in their context: {skipped_count:,}."
    if "unlabelled" in stage:
        yield f"{stage['step']}: {stage['unlabelled']:,} unlabelled rows."
    if "topics" in stage:
        yield f"{name}, most coherent topics: {'; '.join(stage['topics'][:_MAX_LISTED_ITEMS])}."
    if "verbalizer" in stage:
        label_words = (
            f"{label}: {', '.join(words[:_MAX_LISTED_ITEMS])}" for label, words in stage["verbalizer"].items()
        )
        yield f"{name}, best words: {'; '.join(label_words)}."


def _describe_truncation(results: Results) -> Iterator[str]:
    """Yield the largest number of texts that any stage truncated in each split."""
    max_counts: dict[str, int] = {}
    for stage in results["stages"]:
        scored_split = "a held-out fold" if "/fold-" in stage["name"] else str(results["split"])
        for name, text_count in stage.get("truncated", {}).items():
            split = scored_split if name == "scored" else name
            max_counts[split] = max(text_count, max_counts.get(split, 0))
    if counts_text := ", ".join(
        f"{text_count:,} in {split}" for split, text_count in max_counts.items() if text_count
    ):
        yield f"Texts were truncated to the learner's max_length: {counts_text}."
