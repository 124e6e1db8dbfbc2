"""The sentences that open a report: the best arm, the verdicts and the experiment."""

from lit_adapt.report.formatting import (
    format_dev_split,
    format_duration,
    format_interval,
    format_score,
    format_split,
)
from lit_adapt.report.records import Results, get_row_counts

MIN_DEV_ROW_COUNT = 30
"""With fewer dev rows, one row changes a score by over 3 points, and its 95% margin exceeds 18 points."""

_TASK_NAMES = {
    "multilabel": "multi-label classification",
    "multiple_choice": "multiple choice",
    "ner": "entity recognition",
    "qa": "extractive question answering",
    "seq2seq": "text generation",
}


def build_summary(results: Results) -> list[str]:
    """Return the paragraphs that open a report. The first is its title."""
    best_arm = _get_best_arm(results)
    paragraphs = [format_headline(results), format_conclusion(results)]
    if best_arm and len(results["arms"]) > 1 and not results["debug"]:
        paragraphs.insert(0, _format_best_arm(results, best_arm))
    collapse_descriptions = [
        f"{len(arm['collapsed'])} of {len(arm['seeds'])} in {name}"
        for name, arm in results["arms"].items()
        if arm.get("collapsed")
    ]
    if collapse_descriptions:
        paragraphs.insert(
            1, f"Some seeds collapsed to a constant prediction: {', '.join(collapse_descriptions)}."
        )
    return paragraphs


def format_headline(results: Results) -> str:
    """Return the verdicts of `results` as one sentence."""
    if results["debug"]:
        return "A debug run."
    if results["metric"] is None and "task" in results:
        return "The models were trained without labelled rows."
    if results["metric"] is None:
        return "There are no labels, so the held-out loss is the only measure."
    is_held_out = "task" not in results or format_split(results) == "test"
    suffix = "." if is_held_out else f", on {format_split(results)}."
    if clauses := _format_verdict_clauses(results):
        return "; ".join(clauses) + suffix
    name, arm = next((name, arm) for name, arm in results["arms"].items() if arm["scores"])
    return f"{name} scores {format_score(results, arm['mean'])} in {results['metric']}{suffix}"


def _format_verdict_clauses(results: Results) -> list[str]:
    reference, *other_arms = results["arms"]
    clauses: list[str] = []
    for verdict in ("better", "worse", "unclear"):
        names = [name for name in other_arms if results["arms"][name]["verdict"] == verdict]
        if not names:
            continue
        subject = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        if verdict == "unclear":
            predicate = f"{'is' if len(names) == 1 else 'are'} not significantly different from"
        else:
            predicate = f"score{'s' * (len(names) == 1)} {verdict} than"
        clauses.append(f"{subject} {predicate} {'it' if clauses else reference}")
    return clauses


def format_conclusion(results: Results) -> str:
    """Return the best arm on dev with its model directory, or all model directories if dev selects none."""
    arms = results["arms"]
    if best_arm := _get_best_arm(results):
        caveat = f" (not significantly different from {next(iter(arms))})" * (
            arms[best_arm]["verdict"] == "unclear"
        )
        return f"Best on {format_dev_split(results)}: {best_arm}{caveat}, saved in {arms[best_arm]['model']}"
    directories = ", ".join(filter(None, (arm["model"] for arm in arms.values())))
    if results["best"]:
        task = results["task"]
        hint = "Set task.folds=5 to evaluate on all labelled rows, or give a larger task.dev."
        return (
            f"Dev has only {task['rows']['dev']} rows, too few to choose among arms. "
            f"{'Label more rows.' if 'folds' in task else hint} Models: {directories}"
        )
    if "task" in results and results["metric"] is None:
        return f"Nothing was scored: there are no labelled rows. Set task.test=FILE. Models: {directories}"
    return f"{'Models' if 'task' in results else 'Adapted models'}: {directories}"


def describe_experiment(results: Results) -> str:
    """Return the task, the size of each split and corpus, and the pretrained models, as a paragraph."""
    sentences = []
    if task := results.get("task"):
        labels = f" with {len(task['labels']):,} labels" if task["labels"] else ""
        sentences.append(f"Task: {_TASK_NAMES.get(task['type'], task['type'])}{labels}.")
        if row_counts := ", ".join(
            f"{row_count:,} {split}" for split, row_count in get_row_counts(task).items()
        ):
            sentences.append(f"Labelled rows: {row_counts}.")
    if corpora := ", ".join(f"{corpus['texts']:,} for {step}" for step, corpus in results["corpora"].items()):
        sentences.append(f"Texts: {corpora}.")
    arms_by_model: dict[str, list[str]] = {}
    for name, arm in results["arms"].items():
        if base_model := arm.get("base_model"):
            arms_by_model.setdefault(base_model, []).append(name)
    if models := "; ".join(f"{model} ({', '.join(names)})" for model, names in arms_by_model.items()):
        sentences.append(f"Pretrained model: {models}.")
    return " ".join(sentences)


def _get_best_arm(results: Results) -> str | None:
    """Return the best arm on dev, unless dev is too small to rank several arms."""
    if results["best"] and len(results["arms"]) > 1 and results["task"]["rows"]["dev"] < MIN_DEV_ROW_COUNT:
        return None
    return results["best"]


def _format_best_arm(results: Results, name: str) -> str:
    """Return the score and cost of the arm `name`, and its gain if it is not the reference arm."""
    arm = results["arms"][name]
    reference_name, reference = next(iter(results["arms"].items()))
    score = f"{format_score(results, arm['mean'])} {results['metric']} on {format_split(results)}"
    score_clause = f"{name} is best on {format_dev_split(results)}. It scores {score}"
    duration = format_duration(arm["seconds"])
    if not arm["interval"]:
        return f"{score_clause}, and took {duration}."
    gain = f"{format_score(results, arm['delta'], '+')} against {reference_name}"
    significance = ", not significant" if arm["verdict"] == "unclear" else ""
    return (
        f"{score_clause}, {gain} (95% CI {format_interval(results, arm['interval'])}"
        f"{significance}), and took {duration} instead of {format_duration(reference['seconds'])}."
    )
