"""An exported model's README. It holds counts and scores, and none of the user's texts, labels or paths."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import yaml

from lit_adapt.report.formatting import Table, format_score, format_split
from lit_adapt.report.records import Results, StageRecord, get_row_counts
from lit_adapt.report.redaction import redact_settings
from lit_adapt.report.render import escape_markdown, render_markdown_table

_AUTO_CLASSES = {
    None: "AutoModel",
    "transformer": "AutoModelForSequenceClassification",
    "multiple_choice": "AutoModelForMultipleChoice",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "tagger": "AutoModelForTokenClassification",
}
"""By predictor kind, for those that plain transformers loads completely. An adapted model has no kind."""


def render_model_card(
    results: Results,
    arm_name: str,
    metadata: Mapping[str, Any],
    base_model: str | None,
    stages: list[StageRecord],
) -> str:
    """Return the model card of the arm `arm_name`, as Markdown.

    `metadata` is the content of the model's `lit_adapt.json`, if any. `base_model` is a hub name or an
    absolute path, and `stages` are those that produced the model.
    """
    hub_name = base_model if base_model and not PurePath(base_model).is_absolute() else None
    front_matter = {"tags": ["lit-adapt"]} | ({"base_model": hub_name} if hub_name else {})
    origin = f" from {hub_name or 'a local model'}" if base_model else ""
    blocks = [
        f"---\n{yaml.safe_dump(front_matter)}---",
        f"# {escape_markdown(arm_name)}",
        escape_markdown(f"Made with lit-adapt {results['versions']['lit-adapt']}{origin}."),
        _render_usage(arm_name, metadata),
    ]
    tables = [
        _build_steps_table(stages),
        _build_settings_table(results, arm_name),
        _build_data_table(results, stages),
        _build_scores_table(results, arm_name, stages),
    ]
    blocks += [render_markdown_table(table) for table in tables if table.rows]
    return "\n\n".join(blocks) + "\n"


def _render_usage(arm_name: str, metadata: Mapping[str, Any]) -> str:
    """Return the section that shows how to load the model whose `lit_adapt.json` is `metadata`."""
    kind = metadata.get("kind")
    path = json.dumps(f"models/{arm_name}", ensure_ascii=False)
    blocks = ["## Usage"]
    if kind:
        example = '("A first text.", "A second text.")' if len(metadata["text"]) > 1 else '"A text."'
        if kind == "multiple_choice":
            example = '("A passage.", "A question?", ["An option", "Another option"])'
        code = f"import lit_adapt\n\nmodel = lit_adapt.load({path})\nprint(model.predict([{example}]))"
        blocks.append(f"```python\n{code}\n```")
    auto_class = "AutoModelForQuestionAnswering" if metadata.get("type") == "qa" else _AUTO_CLASSES.get(kind)
    if auto_class:
        code = (
            f"from transformers import {auto_class}, AutoTokenizer\n\n"
            f"model = {auto_class}.from_pretrained({path})\ntokenizer = AutoTokenizer.from_pretrained({path})"
        )
        blocks += ["With plain transformers:", f"```python\n{code}\n```"]
        if metadata.get("segmentation"):
            blocks.append(
                "Its spans may then differ from the scored ones. lit-adapt normalizes the text to NFC, makes "
                "the spacing around punctuation canonical, splits tokens at punctuation, at Han characters "
                "and kana and by the rules in `lit_adapt.json`, and reads a long text in windows."
            )
        if kind == "multiple_choice":
            blocks.append(
                'Tokenize each option as the pair `(passage, question + " " + option)`, with '
                '`truncation="only_first"`.'
            )
        if kind == "tagger":
            blocks.append(
                'Only a word\'s first token is trained, so give `pipeline` `aggregation_strategy="first"`. '
                "For a script without spaces, such as Chinese, use lit-adapt."
            )
    else:
        blocks.append("This model needs `lit_adapt.load`. `transformers.pipeline` cannot load it.")
    if (metadata.get("segmentation") or {}).get("rules"):
        blocks.append("The split rules in `lit_adapt.json` hold fragments of words from the training text.")
    if calibration := metadata.get("calibration"):
        thresholds = ", and the thresholds that dev selected are at 0.5" if calibration["offsets"] else ""
        blocks.append(
            f"Its probabilities are calibrated on dev with temperature "
            f"{calibration['temperature']:.2f}{thresholds}."
            + (" The weights include that, so do not apply it again." if calibration["folded"] else "")
        )
    if kind in ("transformer", "tagger"):
        blocks.append("`lit-adapt export` converts it to ONNX.")
    if not kind:
        blocks.append(
            "It has no task head. To fine-tune it, give `lit-adapt train` this directory as `model`."
        )
    return "\n\n".join(blocks)


def _build_steps_table(stages: list[StageRecord]) -> Table:
    rows = [
        [stage["step"], f"{stage.get('updates', 0):,}", f"{stage['tokens']:,}"]
        for stage in stages
        if "tokens" in stage
    ]
    return Table("Steps", ["step", "updates", "tokens"], rows)


def _build_settings_table(results: Results, arm_name: str) -> Table:
    sweep = results["arms"][arm_name].get("sweep")
    settings = redact_settings(sweep["selected"]) if sweep else {}
    rows = [[name, str(value)] for name, value in settings.items()]
    return Table("Settings selected on dev", ["setting", "value"], rows)


def _build_data_table(results: Results, stages: list[StageRecord]) -> Table:
    steps = dict.fromkeys(stage["step"] for stage in stages)
    corpora = results["corpora"]
    rows = [[f"{step} texts", f"{corpora[step]['texts']:,}"] for step in steps if step in corpora]
    if task := results.get("task"):
        rows += [[f"{split} rows", f"{row_count:,}"] for split, row_count in get_row_counts(task).items()]
        if task["shots"] is not None:
            rows.append(["train rows used per label", str(task["shots"])])
        if task["labels"]:
            rows.append(["labels", f"{len(task['labels']):,}"])
    return Table("Data", ["data", "count"], rows)


def _build_scores_table(results: Results, arm_name: str, stages: list[StageRecord]) -> Table:
    rows = [
        [f"{stage['step']}, held-out loss", f"{stage['loss_before']:.3f} to {stage['loss_after']:.3f}"]
        for stage in stages
        if stage.get("loss_before")
    ]
    if results["metric"]:
        arm = results["arms"][arm_name]
        title = f"{results['task']['type']}, {results['metric']} on {format_split(results)}"
        score = arm["scores"][arm["seeds"].index(arm["seed"])]
        # An out-of-fold score is that of the folds' models, not of the exported one.
        subject = "seed" if "folds" in results["task"] and results["split"] == "dev" else "model"
        rows.append([f"{title}, this {subject}", format_score(results, score)])
        if len(arm["seeds"]) > 1:
            rows.append([f"{title}, mean of {len(arm['seeds'])} seeds", format_score(results, arm["mean"])])
    return Table("Scores", ["measure", "score"], rows)
