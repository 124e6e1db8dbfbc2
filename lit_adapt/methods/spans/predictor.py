"""Predictors of entities and answers. Their offsets refer to the input texts as given."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.spans.records import Span, SpanRecord, build_records, describe_label
from lit_adapt.methods.spans.decoding import Candidates, Decoder
from lit_adapt.methods.spans.reader import SNAPSHOT_PATTERN, load_reader
from lit_adapt.methods.spans.segmentation import read_segmentation
from lit_adapt.methods.spans.tagging import (
    compute_tag_logits,
    decode_entities,
    get_tag_names,
    split_log_probs,
)
from lit_adapt.methods.spans.windows import WindowBatch, Windows
from lit_adapt.nn.batch import PackedBatch, group_by_tokens
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.heads import load_tagger
from lit_adapt.nn.inference import prepare_for_inference
from lit_adapt.nn.pretrained import load_tokenizer
from lit_adapt.predictors.base import Predictor, Texts
from lit_adapt.predictors.layout import PredictorMetadata


class SpanPredictor(Predictor):
    """The base of taggers and readers: windowing, batching and the output rows."""

    queries: Mapping[str, str] | None = None
    """The description of each entity type, for a reader of entities."""

    def __init__(
        self,
        model_directory: Path,
        metadata: PredictorMetadata,
        trainer: TrainerConfig,
        labels: Sequence[str],
    ) -> None:
        super().__init__(metadata, labels)
        self.hardware = choose_hardware(trainer)
        self.tokenizer = load_tokenizer(model_directory)
        self.segmentation = read_segmentation(metadata)

    @abstractmethod
    def find_spans(self, records: Sequence[SpanRecord]) -> list[list[Span]]:
        """Return the predicted spans of each distinct `row_index` of `records`."""

    def make_windows(self, records: Sequence[SpanRecord], *, joins_queries: bool = True) -> Windows:
        """Return the windows of `records`, with the length and the segmentation of the model's training."""
        max_length = self.tokenizer.model_max_length
        return Windows(self.tokenizer, records, max_length, self.segmentation, joins_queries=joins_queries)

    @torch.inference_mode()
    def map_windows[Output](
        self, forward: Callable[[PackedBatch, WindowBatch], dict[int, Output]], windows: Windows
    ) -> dict[int, Output]:
        """Return the outputs of `forward` on all batches of `windows`, keyed by window index."""
        outputs: dict[int, Output] = {}
        with self.hardware.autocast():
            for indices in group_by_tokens(windows.lengths, self.hardware.micro_batch_tokens):
                tokens, batch = windows.make_batch(indices)
                outputs |= forward(tokens.to(self.hardware.device), batch.to(self.hardware.device))
        return outputs

    def predict_rows(self, texts: Texts) -> list[dict[str, Any]]:
        examples = self._normalize_inputs(texts)
        predicted = self.find_spans(build_records(examples, None, self.queries)) if examples else []
        if self.task_type == "qa":
            return [_format_answer(spans) for spans in predicted]
        return [
            {"prediction": [_format_entity(span, text) for span in spans]}
            for (text,), spans in zip(examples, predicted, strict=True)
        ]

    def predict(self, texts: Texts) -> list[Any]:
        """Return the entities of each of `texts`, or for each (question, context) pair its answer.

        An entity has `start`, `end`, `label`, `confidence` and `text`, and an answer all but `label`.
        """
        if self.task_type != "qa":
            return super().predict(texts)
        return [{"text": row.pop("prediction")} | row for row in self.predict_rows(texts)]


def _format_entity(span: Span, text: str) -> dict[str, Any]:
    return span._asdict() | {"confidence": round(span.confidence, 4), "text": text[span.start : span.end]}


def _format_answer(spans: list[Span]) -> dict[str, Any]:
    if not spans:
        return {"prediction": "", "start": None, "end": None, "confidence": None}
    start, end, text, confidence = spans[0]
    return {"prediction": text, "start": start, "end": end, "confidence": round(confidence, 4)}


class TaggerPredictor(SpanPredictor):
    """A transformers token classifier, run on the fast path."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        model = load_tagger(model_directory)
        self.tags = get_tag_names(model)
        super().__init__(model_directory, metadata, trainer, sorted({tag[2:] for tag in self.tags} - {""}))
        self.model = prepare_for_inference(model, self.hardware)

    def compute_log_probs(self, tokens: PackedBatch, batch: WindowBatch) -> dict[int, Any]:
        """Return the (words, tags) log-probabilities of each window in `batch`."""
        return split_log_probs(compute_tag_logits(self.model, tokens, batch), batch)

    def find_spans(self, records: Sequence[SpanRecord]) -> list[list[Span]]:
        windows = self.make_windows(records)
        return decode_entities(windows, self.map_windows(self.compute_log_probs, windows), self.tags)


class ReaderPredictor(SpanPredictor):
    """A reader that answers questions, or finds entities by the descriptions of their types."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(model_directory, metadata, trainer, list(metadata["queries"] or ()))
        self.queries = metadata["queries"]
        self.decoder = Decoder(**metadata["decoding"])
        final_model = load_reader(model_directory, finds_mentions=self.task_type == "ner")
        models = [final_model]
        for path in sorted(model_directory.glob(SNAPSHOT_PATTERN)):
            weights = load_file(path)
            models.append(copy.deepcopy(final_model))
            models[-1].load_state_dict({name: weights[name] for name in final_model.state_dict()})
        # Only after the snapshots are loaded, as this may cast the weights that they are copied into.
        self.models = [prepare_for_inference(model, self.hardware) for model in models]

    def ask_for(self, types: Mapping[str, str | None]) -> None:
        """Predict the entity `types` from now on.

        Args:
            types: Each type's description. None selects the description from training, or else its name.

        Raises:
            UserError: If this reader answers questions, or `types` is empty.
        """
        if self.queries is None:
            return super().ask_for(types)
        if not types:
            raise UserError("ask_for needs at least one entity type, as in ask_for({'person': None}).")
        self.queries = {
            label: description or self.queries.get(label) or describe_label(label)
            for label, description in types.items()
        }
        self.labels = list(types)
        return None

    def start_evaluation(self, split: Split, **options: Any) -> None:
        if self.queries and (queries := options.get("queries")):
            self.ask_for(queries)

    def find_spans(self, records: Sequence[SpanRecord]) -> list[list[Span]]:
        def find_candidates(tokens: PackedBatch, batch: WindowBatch) -> Candidates:
            is_question = records[0].kind == "answer"
            return self.decoder.find_candidates(self.models, tokens, batch, is_question=is_question)

        windows = self.make_windows(records, joins_queries=hasattr(self.models[0], "span_scorer"))
        return self.decoder.decode_spans(windows, self.map_windows(find_candidates, windows))
