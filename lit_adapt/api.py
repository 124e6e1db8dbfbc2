"""The Python API."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_adapt import interrupts
from lit_adapt.config.domains import load_domains_config
from lit_adapt.config.loader import Overrides, Recipe, parse_overrides
from lit_adapt.config.runs import load_runs
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path
from lit_adapt.launch.evaluate_command import evaluate_predictor
from lit_adapt.launch.train_command import train_runs
from lit_adapt.methods.domain_similarity.comparison import compare_domains
from lit_adapt.methods.selection.command import load_selection_config, plan_selection, write_selection
from lit_adapt.pipeline.runs import plan_runs
from lit_adapt.predictors.base import Predictor
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.report.notebook import RunResults
from lit_adapt.storage.transaction import recover_export
from lit_adapt.training.extensions import apply_trainer_extensions, use_trainer_extensions


def train(
    recipe: Recipe | None = None,
    overrides: Overrides | None = None,
    *,
    callbacks: Any = None,
    logger: Any = None,
) -> RunResults:
    """Run a comparison of arms.

    Args:
        recipe: The path of a YAML file, the name of a shipped recipe, or settings as in `overrides`.
        overrides: A list of `key=value`, or a dictionary with nested or dotted keys.
        callbacks: Lightning callbacks for the Trainer of every training stage that is not cached. Their
            classes and scalar attributes are part of stage keys. With them or with `logger`, the stages run
            in turn in this process, on one device.
        logger: A Lightning logger, or a list of them, for the same Trainers.

    Returns:
        The content of `results.json`, with failed stages under `failures`. For a recipe with `runs`: each
        run's results under `runs`, all their `failures`, and the `run_dir` that holds them. It displays as a
        table in a notebook, and has `to_dataframe()`.

    Raises:
        UserError: If a setting or an input is invalid.
        TrainingError: If no arm finishes.
    """
    with _handle_interruptions(), use_trainer_extensions(callbacks, logger):
        runs = load_runs(recipe, overrides)
        if callbacks or logger:
            runs = apply_trainer_extensions(runs)
        return RunResults(train_runs(plan_runs(runs, download=True)))


def select(
    recipe: Recipe | None = None, overrides: Overrides | None = None, *, overwrite: bool = False
) -> dict[str, Any]:
    """Write the domain texts that are most similar to the task's to the file in the setting `out`.

    Args:
        recipe: As for `train`.
        overrides: As for `train`, and also `out`, `k`, `budget`, `method` and `encoder`.
        overwrite: Replace `out` even if it is not an unedited earlier output.

    Returns:
        The counts of selected and excluded texts, examples, and VAMPIRE's topics.

    Raises:
        UserError: If a setting or an input is invalid.
        TrainingError: If a stage fails.
    """
    with _handle_interruptions():
        config, output_name = load_selection_config(recipe, overrides)
        output_path = expand_user_path(output_name)
        return write_selection(plan_selection(config, output_path), output_path, overwrite=overwrite)


def domains(arguments: Overrides) -> dict[str, Any]:
    """Compare corpora by vocabulary overlap and language-model loss.

    Args:
        arguments: `NAME=FILES` for each corpus, and the settings of `lit-adapt domains`.

    Returns:
        The content of `domains.json`.

    Raises:
        UserError: If a setting or an input is invalid.
    """
    with _handle_interruptions():
        return dict(compare_domains(*load_domains_config(arguments)))


def load(model_dir: str | os.PathLike, *, accelerator: str = "auto", precision: str = "auto") -> Predictor:
    """Load an exported model.

    Args:
        model_dir: `RUN_DIR/models/ARM`, an ONNX export, or any transformers sequence classifier.
        accelerator: As the setting `trainer.accelerator`.
        precision: As the setting `trainer.precision`.

    Returns:
        A predictor with `predict(texts)`, `predict_proba(texts)` and `labels`.

    Raises:
        UserError: If `model_dir` does not hold a model that can predict.
    """
    model_directory = expand_user_path(model_dir)
    recover_export(model_directory)
    return load_predictor(model_directory, TrainerConfig(accelerator=accelerator, precision=precision))


def evaluate(
    model: str | os.PathLike | Predictor,
    data: Any,
    overrides: Overrides | None = None,
    *,
    accelerator: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Score an exported model on labelled data. It needs no cache and no training data.

    Args:
        model: A directory that `load` takes, or the predictor that it returned.
        data: A labelled file, a DataFrame, a `datasets.Dataset` or a list of rows.
        overrides: How to read `data`, where that differs from training: `task.text`, `task.label`,
            `task.labels`, `task.label_columns`, `task.separator`, `task.offsets`, `task.tags` and
            `task.answer_format`.
        accelerator: As for `load`.
        precision: As for `load`.

    Returns:
        `rows`, the task `type`, all its `metrics`, their 95% `intervals` and the number of `truncated` texts.
        For labels and entities, `labels` has each one's `precision`, `recall`, `f1` and `support`. For
        labels, `calibration` has the calibration `error`, and the `accuracy` at each `coverage`.

    Raises:
        UserError: If `model` or `data` is invalid, or `data` has a label that the model lacks.
    """
    override_values = parse_overrides(overrides)
    if not isinstance(model, Predictor):
        model = load(model, accelerator=accelerator, precision=precision)
    return evaluate_predictor(model, data, override_values)


def export(
    model_dir: str | os.PathLike,
    out: str | os.PathLike,
    *,
    format: str = "onnx",
    quantize: bool = False,
    data: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Convert a classifier, regressor or tagger to ONNX, and check its predictions against the original's.

    Args:
        model_dir: `RUN_DIR/models/ARM`, or any transformers sequence classifier.
        out: The directory to write, which `load`, `predict` and `evaluate` take.
        format: Only `onnx`.
        quantize: Store the weights in int8.
        data: Texts for the check, in any form that `evaluate` takes. Default: the run's scored rows.
        overwrite: Replace an earlier export in `out` even if it was edited.

    Returns:
        The `agreement` and `max_difference` of the predictions on `rows` texts, and for `original` and `onnx`
        their `megabytes`, `latency_ms` and `rows_per_second`.

    Raises:
        UserError: If the model cannot be exported, or `out` holds other files.
        TrainingError: If the float32 graph's predictions differ from the original's.
    """
    from lit_adapt.methods.onnx.export import export_onnx  # imports torch

    if format != "onnx":
        raise UserError(f"format must be onnx, got {format!r}.")
    model_directory = expand_user_path(model_dir)
    recover_export(model_directory)
    return export_onnx(
        model_directory, expand_user_path(out), quantize=quantize, data=data, overwrite=overwrite
    )


@contextmanager
def _handle_interruptions() -> Iterator[None]:
    """Handle termination signals inside the block, and re-raise SIGINT as `KeyboardInterrupt`."""
    try:
        with interrupts.handle_signals():
            yield
    except interrupts.Interrupted as interruption:
        if interruption.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
