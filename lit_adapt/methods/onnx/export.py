"""`lit-adapt export`: converts a model directory to ONNX, verifies it, and writes the new directory."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lit_adapt.errors import TrainingError, UserError
from lit_adapt.formats.files import write_json, write_text
from lit_adapt.methods.onnx.graph import GRAPH_FILE, quantize_graph, require_packages, write_graph
from lit_adapt.methods.onnx.plan import ONNX_KINDS
from lit_adapt.methods.onnx.predictor import FLOAT32_CPU
from lit_adapt.methods.onnx.report import render_onnx_model_card
from lit_adapt.methods.onnx.verification import (
    Measurement,
    compare_measurements,
    measure_predictor,
    read_examples,
)
from lit_adapt.nn.heads import load_classifier, load_tagger
from lit_adapt.nn.pretrained import load_tokenizer
from lit_adapt.predictors.layout import METADATA_FILE, METADATA_FORMAT, PredictorMetadata, read_metadata
from lit_adapt.predictors.loading import load_predictor
from lit_adapt.storage.manifest import compute_digest

logger = logging.getLogger(__name__)

_MAX_FLOAT32_PROBABILITY_DIFFERENCE = 1e-3
_MIN_FLOAT32_AGREEMENT = 0.95  # where there are no probabilities to compare; near-ties can flip a row
_MIN_QUANTIZED_AGREEMENT = 0.95


def export_onnx(
    model_directory: Path, output_directory: Path, *, quantize: bool, data: Any, overwrite: bool
) -> dict[str, Any]:
    """Export the model in `model_directory` to `output_directory`. `lit_adapt.export` has the details."""
    if (kind := read_metadata(model_directory)["kind"]) not in ONNX_KINDS:
        raise UserError(
            f"{model_directory} holds a model of kind {kind!r}. ONNX export takes a transformers classifier, "
            "regressor or tagger, as the learners finetune, pet, ipet and self_train produce."
        )
    require_packages("onnx", "onnxscript", "onnxruntime")
    previous_files = _check_output_directory(model_directory, output_directory, overwrite=overwrite)
    original = load_predictor(model_directory, FLOAT32_CPU)
    examples, source = read_examples(original, model_directory, data)
    expected = measure_predictor(original, examples)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".lit-adapt-", dir=output_directory.parent
    ) as temporary_directory:
        staging_directory = Path(temporary_directory, "float32")
        logger.info(f"Exporting to ONNX, and checking it on {len(examples):,} texts.")
        metadata = _write_float32_export(original, model_directory, staging_directory)
        actual = measure_predictor(load_predictor(staging_directory, FLOAT32_CPU), examples)
        _check_float32_export(original.task_type, expected, actual)
        if quantize:
            metadata["quantized"] = True
            staging_directory = _write_quantized_export(staging_directory, metadata)
            actual = measure_predictor(load_predictor(staging_directory, FLOAT32_CPU), examples)
        agreement, max_difference = compare_measurements(original.task_type, expected, actual)
        weight_paths = [*model_directory.glob("*.safetensors")] or [*model_directory.glob("*.bin")]
        results = {
            "out": str(output_directory),
            "quantized": quantize,
            "rows": len(examples),
            "source": source,
            "agreement": agreement,
            "max_difference": max_difference,
            "original": _describe_model(weight_paths, expected),
            "onnx": _describe_model(list(staging_directory.glob(f"{GRAPH_FILE}*")), actual),
        }
        write_text(staging_directory / "README.md", render_onnx_model_card(metadata, results))
        if not overwrite:
            _check_no_name_collision(staging_directory, output_directory, previous_files)
        _publish_files(staging_directory, output_directory, metadata, previous_files)
    if quantize and agreement < _MIN_QUANTIZED_AGREEMENT:
        logger.warning(
            f"Quantization changed {1 - agreement:.1%} of the predictions. Compare both models with "
            "`lit-adapt evaluate`, or export without --quantize."
        )
    return results


def _check_output_directory(model_directory: Path, output_directory: Path, *, overwrite: bool) -> list[Path]:
    """Return the files of an earlier export in `output_directory`. Raise if it holds other content."""
    resolved_directory = output_directory.resolve()
    if resolved_directory.is_relative_to(model_directory.resolve()):
        raise UserError(f"{output_directory} is inside the model's directory. Set -o to a new directory.")
    if not next(path for path in (resolved_directory, *resolved_directory.parents) if path.exists()).is_dir():
        raise UserError(f"{output_directory} is a file, or is below one. Set -o to a directory.")
    paths = list(output_directory.iterdir()) if output_directory.exists() else []
    metadata = read_metadata(output_directory) if (output_directory / METADATA_FILE).is_file() else {}
    if paths and metadata.get("kind") not in ONNX_KINDS.values():
        raise UserError(f"{output_directory} has files but is not an ONNX export. Set -o to a new directory.")
    digests = metadata.get("files", {})
    previous_files = [path for path in paths if path.name in digests]
    for path in () if overwrite else previous_files:
        if compute_digest(path) != digests[path.name]:
            raise UserError(f"{path} was edited after its export. Add --overwrite, or set another -o.")
    return previous_files


def _check_no_name_collision(
    staging_directory: Path, output_directory: Path, previous_files: list[Path]
) -> None:
    """Raise a `UserError` if a staged file would replace one that the user added to `output_directory`."""
    for name in sorted({path.name for path in staging_directory.iterdir()} - {METADATA_FILE}):
        if (path := output_directory / name).exists() and path not in previous_files:
            raise UserError(f"{path} is not part of the earlier export. Add --overwrite, or set another -o.")


def _write_float32_export(original: Any, model_directory: Path, directory: Path) -> PredictorMetadata:
    """Write the graph, tokenizer and metadata of `original` to `directory`, and return the metadata."""
    is_tagger = original.metadata["kind"] == "tagger"
    metadata = {
        "format": METADATA_FORMAT,
        **original.metadata,
        "kind": ONNX_KINDS[original.metadata["kind"]],
        "labels": original.labels,
        "quantized": False,
    }
    if is_tagger:
        metadata["tags"] = original.tags
    # Separate instances, because the predictor's model has hooks and its tokenizer has truncation state.
    model = (load_tagger if is_tagger else load_classifier)(model_directory)
    model.config.save_pretrained(directory)
    tokenizer = load_tokenizer(model_directory)
    if not is_tagger:
        tokenizer.model_max_length = original.max_length
    tokenizer.save_pretrained(directory)
    write_graph(model, tokenizer, directory / GRAPH_FILE)
    write_json(directory / METADATA_FILE, metadata)
    return metadata


def _check_float32_export(task_type: str, expected: Measurement, actual: Measurement) -> None:
    """Raise a `TrainingError` if the float32 export's predictions differ by more than rounding."""
    agreement, max_difference = compare_measurements(task_type, expected, actual)
    if task_type == "regression" or max_difference is None:
        is_equivalent = agreement >= _MIN_FLOAT32_AGREEMENT
    else:
        is_equivalent = max_difference <= _MAX_FLOAT32_PROBABILITY_DIFFERENCE
    if not is_equivalent:
        detail = "" if max_difference is None else f", with differences of up to {max_difference:.2g}"
        raise TrainingError(
            f"The ONNX graph agrees with the original on {agreement:.1%} of the texts{detail}, so torch's "
            "exporter did not convert this model correctly. Nothing was written."
        )


def _write_quantized_export(float32_directory: Path, metadata: PredictorMetadata) -> Path:
    """Write a quantized copy of `float32_directory` beside it, with `metadata`, and return its path."""
    directory = float32_directory.with_name("int8")
    shutil.copytree(float32_directory, directory, ignore=shutil.ignore_patterns(f"{GRAPH_FILE}*"))
    quantize_graph(float32_directory / GRAPH_FILE, directory / GRAPH_FILE)
    write_json(directory / METADATA_FILE, metadata)
    return directory


def _describe_model(weight_paths: list[Path], measurement: Measurement) -> dict[str, float]:
    return {
        "megabytes": sum(path.stat().st_size for path in weight_paths) / 1e6,
        "latency_ms": measurement.latency_ms,
        "rows_per_second": measurement.rows_per_second,
    }


def _publish_files(
    staging_directory: Path, output_directory: Path, metadata: PredictorMetadata, previous_files: list[Path]
) -> None:
    """Move the export from `staging_directory` to `output_directory`, replacing `previous_files` there.

    Other files are retained. The metadata records digests, with which the next export detects edits.
    """
    paths = [path for path in staging_directory.iterdir() if path.name != METADATA_FILE]
    digests = {path.name: compute_digest(path) for path in paths}
    write_json(staging_directory / METADATA_FILE, metadata | {"files": digests})
    if not output_directory.exists():
        shutil.move(staging_directory, output_directory)
        return
    # The graph is removed first and added last, so that an interrupted replacement cannot be loaded.
    for path in sorted(previous_files, key=lambda path: path.name != GRAPH_FILE):
        path.unlink()
    for path in sorted(
        staging_directory.iterdir(), key=lambda path: (path.name == GRAPH_FILE, path.name != METADATA_FILE)
    ):
        shutil.move(path, output_directory / path.name)
