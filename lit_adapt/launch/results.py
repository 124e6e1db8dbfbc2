"""Writes a run directory: results, reports, and copies of models and predictions that outlive the cache."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import cast

from lit_adapt.config.loader import to_yaml
from lit_adapt.errors import TrainingError
from lit_adapt.formats.files import read_versioned_json, write_json, write_text
from lit_adapt.formats.run_files import CONFIG_FILE, ERROR_ANALYSIS_FILE, REPORT_FILES, RESULTS_FILE
from lit_adapt.launch.local import StageResult
from lit_adapt.launch.overview import write_overview
from lit_adapt.launch.previous_run import (
    RUN_FILES,
    archive_unreplaced_exports,
    is_less_complete,
    read_previous_results,
    register_untracked_files,
)
from lit_adapt.launch.result_records import ExecutedPlan, build_results, get_predictions_name
from lit_adapt.pipeline.chain import Chain
from lit_adapt.pipeline.graph import Plan
from lit_adapt.pipeline.overwrites import list_input_paths
from lit_adapt.pipeline.stage import (
    MODEL_DIRECTORY,
    PREDICTIONS_FILE,
    Stage,
    compute_digest,
    sort_topologically,
)
from lit_adapt.predictors.calibration_files import patch_output_layer, read_calibration_metadata
from lit_adapt.predictors.layout import METADATA_FILE, READER_SETTINGS, get_export_path, read_metadata
from lit_adapt.report.model_card import render_model_card
from lit_adapt.report.records import RESULTS_FORMAT, Results
from lit_adapt.report.storage import read_results, write_report
from lit_adapt.storage.transaction import Transaction, open_transaction
from lit_adapt.training.loggers.wandb_run import WandbRun

logger = logging.getLogger(__name__)


def write_run(plan: Plan, stage_results: dict[str, StageResult]) -> Results:
    """Replace the results in the run directory of `plan` in one transaction, and return them.

    `stage_results` are by stage key. Raises `TrainingError` if no arm finished.
    """
    execution = ExecutedPlan(plan, stage_results)
    if not any(execution.finished_chains.values()):
        failure = execution.failures[0]
        raise TrainingError(f"No arm finished. {failure['stage']}: {failure['error']}")
    results = build_results(execution)
    with open_transaction(plan.run_dir) as transaction:
        previous_results = read_previous_results(plan.run_dir)
        if previous_results and is_less_complete(results, previous_results):
            logger.warning(
                "%s keeps its earlier results, which have the same settings and more stages.", plan.run_dir
            )
            return previous_results | {"failures": execution.failures}
        if previous_results:
            register_untracked_files(transaction, previous_results)
        archive_unreplaced_exports(transaction, results, previous_results, list_input_paths(plan))
        _stage_files(transaction, execution, results)
        transaction.commit(RUN_FILES)
    write_overview(plan.run_dir.parent)
    if plan.config.wandb.project and results["metric"]:
        _log_comparison(plan, results)
    return results


def rewrite_report(run_dir: Path) -> None:
    """Replace the reports in `run_dir`, and the paths in its results if it has moved."""
    with open_transaction(run_dir) as transaction:
        results = read_results(run_dir)
        register_untracked_files(transaction, results)
        if results != read_versioned_json(run_dir / RESULTS_FILE, RESULTS_FORMAT):
            write_json(transaction.staging_directory / RESULTS_FILE, results)
        prediction_paths = {
            name: list(map(Path, arm.get("predictions", []))) for name, arm in results["arms"].items()
        }
        write_report(transaction.staging_directory, results, prediction_paths)
        transaction.retain([ERROR_ANALYSIS_FILE])  # in case the predictions were deleted
        transaction.commit(REPORT_FILES)


def _stage_files(transaction: Transaction, execution: ExecutedPlan, results: Results) -> None:
    """Write every output of `execution` to the staging directory of `transaction`."""
    prediction_paths = {}
    for arm, chains in execution.finished_chains.items():
        prediction_paths[arm] = _export_predictions(transaction, execution, arm)
        for chain in chains:
            if chain.seed == results["arms"][arm]["seed"]:
                _export_model(transaction, execution, results, arm, chain)
    write_text(transaction.staging_directory / CONFIG_FILE, to_yaml(execution.plan.config))
    write_json(transaction.staging_directory / RESULTS_FILE, results)
    # Importing matplotlib and drawing take most of the time of a run whose stages are all cached.
    if transaction.is_unchanged(RESULTS_FILE) and transaction.is_unedited(REPORT_FILES):
        transaction.retain(REPORT_FILES)
    else:
        write_report(transaction.staging_directory, results, prediction_paths)


def _export_predictions(transaction: Transaction, execution: ExecutedPlan, arm: str) -> list[Path]:
    """Stage the predictions of each finished seed of `arm`, and return their paths in the cache."""
    paths = []
    for chain in execution.finished_chains[arm]:
        if chain.evaluation:
            paths.append(execution.plan.store.get_directory(chain.evaluation) / PREDICTIONS_FILE)
            transaction.copy_file(paths[-1], get_predictions_name(arm, chain.seed), chain.evaluation.key)
    return paths


def _export_model(
    transaction: Transaction, execution: ExecutedPlan, results: Results, arm: str, chain: Chain
) -> None:
    """Stage the model of `chain` as `models/ARM`, with its calibration and its model card."""
    store = execution.plan.store
    producer = cast(Stage, chain.model_stage)
    source_directory = store.get_directory(producer) / MODEL_DIRECTORY
    metadata = read_metadata(source_directory) if (source_directory / METADATA_FILE).is_file() else {}
    evaluation_directory = store.get_directory(chain.evaluation) if chain.evaluation else None
    if metadata:
        metadata["task"] = {name: getattr(execution.plan.config.task, name) for name in READER_SETTINGS}
    if metadata and evaluation_directory:
        metadata |= read_calibration_metadata(evaluation_directory)
    calibration = metadata.get("calibration", {})
    transaction.reserve_directory(f"models/{arm}")
    for path in sorted(filter(Path.is_file, source_directory.rglob("*"))):
        export_path = get_export_path(metadata.get("kind"), path.relative_to(source_directory))
        name = f"models/{arm}/{export_path.as_posix()}"
        if path == source_directory / METADATA_FILE:
            transaction.copy_file(path, name, compute_digest(metadata), partial(write_json, content=metadata))
        elif path.suffix == ".safetensors" and evaluation_directory and calibration.get("folded"):
            patch_weights = partial(patch_output_layer, stage_directory=evaluation_directory)
            transaction.copy_file(path, name, compute_digest([producer.key, calibration]), patch_weights)
        else:
            transaction.copy_file(path, name, producer.key)
    stages = list(map(execution.describe_stage, sort_topologically([producer])))
    card_name = f"models/{arm}/README.md"
    model_card = render_model_card(results, arm, metadata, results["arms"][arm]["base_model"], stages)
    write_text(transaction.staging_directory / card_name, model_card)
    transaction.unstage_if_unchanged(card_name)


def _log_comparison(plan: Plan, results: Results) -> None:
    """Log the comparison table as a separate W&B run, unless the same table is already logged."""
    header = ["arm", "seeds", "mean", "std", "delta", "verdict", "low", "high"]
    rows = [
        [
            name,
            len(arm["scores"]),
            arm["mean"],
            arm["std"],
            arm["delta"],
            arm["verdict"],
            *(arm["interval"] or (None, None)),
        ]
        for name, arm in results["arms"].items()
    ]
    run_id = compute_digest([str(plan.run_dir), asdict(plan.config.wandb), rows])
    if not any(plan.run_dir.glob(f"wandb/*-{run_id}")):
        config = {"metric": results["metric"], "split": results["split"], "best": results["best"]}
        identity = {"id": run_id, "name": "comparison", "group": plan.group, "job_type": "comparison"}
        run = WandbRun(plan.config.wandb, plan.run_dir, config=config, **identity)
        run.log_table("comparison", header, rows)
        run.finish(succeeded=True)
