"""Conversion of a transformers model to an ONNX graph, its quantization, and its execution."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_adapt.errors import UserError
from lit_adapt.nn.batch import PackedBatch
from lit_adapt.nn.pretrained import silence_transformers

# ONNX Runtime's wheels send usage data to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

GRAPH_FILE = "model.onnx"
_MAX_EMBEDDED_WEIGHT_BYTES = 1_900_000_000  # a protobuf message is limited to 2 GiB


def require_packages(*names: str) -> None:
    """Raise a `UserError` unless the packages `names` are installed."""
    if missing_names := [name for name in names if not find_spec(name)]:
        raise UserError(f"ONNX models need {', '.join(missing_names)}. Run `pip install 'lit-adapt[onnx]'`.")


class _LogitsModule(nn.Module):
    """Wraps a transformers `model` so that it returns only its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        optional_inputs = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **optional_inputs).logits


def write_graph(model: Any, tokenizer: Any, path: Path) -> None:
    """Write the transformers `model` to `path`, with dynamic batch and sequence axes.

    The inputs are those that `tokenizer` returns, and the output is `logits`. Raises `UserError` if torch's
    exporter does not support the architecture.
    """
    # Tracing specializes an axis of size 1, and can drop a mask that has no padding.
    encoding = tokenizer(
        ["a b c", "a b c d e f"], padding=True, return_attention_mask=True, return_tensors="pt"
    )
    input_names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in encoding]
    model.config.use_cache = False
    model.set_attn_implementation("eager")  # it has no data-dependent branch, and converts to fewer nodes
    try:
        with _silence_converters():
            program = torch.onnx.export(
                _LogitsModule(model).eval(),
                tuple(encoding[name] for name in input_names),
                input_names=input_names,
                output_names=["logits"],
                dynamic_shapes=tuple({0: "batch", 1: "sequence"} for _ in input_names),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"torch cannot export a {model.config.model_type} model to ONNX: {cause}") from error
    assert program is not None
    # Node metadata holds stack traces with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    program.save(path, external_data=weight_bytes > _MAX_EMBEDDED_WEIGHT_BYTES)


def quantize_graph(source_path: Path, target_path: Path) -> None:
    """Write the graph at `source_path` to `target_path` with int8 weights and dynamic activation scales."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph = onnx.load(source_path)
    # The exporter's shape annotations conflict with those that the quantizer infers.
    del graph.graph.value_info[:]
    weight_bytes = sum(len(tensor.raw_data) for tensor in graph.graph.initializer)
    with _silence_converters():
        quantize_dynamic(
            graph,
            target_path,
            op_types_to_quantize=["MatMul", "Gather"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # full 8-bit weights saturate on x86 processors without VNNI
            use_external_data_format=weight_bytes > _MAX_EMBEDDED_WEIGHT_BYTES,
        )


class OnnxModel:
    """Runs the graph in `model_directory` on the CPU. `pad_token_id` fills its padded batches."""

    def __init__(self, model_directory: Path, pad_token_id: int, *, is_quantized: bool) -> None:
        require_packages("onnxruntime")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # the default ignores OMP_NUM_THREADS
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(
                model_directory / GRAPH_FILE, options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise UserError(
                f"{model_directory / GRAPH_FILE} is damaged ({type(error).__name__}). Export the model again."
            ) from error
        self.input_names = [graph_input.name for graph_input in self.session.get_inputs()]
        self.pad_token_id = pad_token_id
        self.is_quantized = is_quantized

    def compute_logits(self, batch: PackedBatch) -> Tensor:
        """Return (sequences, labels) logits for a classifier, or (tokens, tags) logits for a tagger."""
        arrays = {
            "input_ids": batch.input_ids.numpy(),
            "attention_mask": np.ones(sum(batch.lengths), np.int64),
        }
        if batch.token_type_ids is not None:
            arrays["token_type_ids"] = batch.token_type_ids.numpy()
        if not self.is_quantized:
            return torch.from_numpy(self._run_padded(arrays, np.array(batch.lengths)))
        # Activation scales are per batch, so a text's prediction would depend on the rest of its batch.
        outputs = [
            self._run_padded(
                {name: array[start : start + length] for name, array in arrays.items()}, np.array([length])
            )
            for start, length in zip(batch.start_indices.tolist(), batch.lengths, strict=True)
        ]
        return torch.from_numpy(np.concatenate(outputs))

    def _run_padded(self, packed_arrays: dict[str, np.ndarray], lengths: np.ndarray) -> np.ndarray:
        """Pad each of `packed_arrays` to sequences of `lengths`, and return the graph's unpadded output."""
        is_token = np.arange(lengths.max()) < lengths[:, None]
        inputs = {}
        for name in self.input_names:
            inputs[name] = np.full(is_token.shape, self.pad_token_id if name == "input_ids" else 0, np.int64)
            inputs[name][is_token] = packed_arrays.get(name, 0)
        (logits,) = self.session.run(None, inputs)
        return logits[is_token] if logits.ndim == 3 else logits


@contextmanager
def _silence_converters() -> Iterator[None]:
    """Suppress the warnings of the exporter and the quantizer. The result is checked by its predictions."""
    previous_level = logging.root.manager.disable
    root_handlers = list(logging.root.handlers)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), silence_transformers():
            yield
    finally:
        logging.disable(previous_level)
        logging.root.handlers = root_handlers  # the quantizer's `logging.warning` installs one
