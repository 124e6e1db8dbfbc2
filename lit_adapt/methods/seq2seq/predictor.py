"""The predictor of an exported encoder-decoder."""

from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.methods.seq2seq.generation import add_prefix, generate_texts
from lit_adapt.nn.encoding import encode_examples
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.inference import prepare_for_inference
from lit_adapt.nn.pretrained import load_seq2seq, load_tokenizer
from lit_adapt.predictors.base import Predictor, Texts
from lit_adapt.predictors.layout import PredictorMetadata


class Seq2SeqPredictor(Predictor):
    """Generates an output text for each input, after adding the prefix from training."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(metadata)
        self.hardware = choose_hardware(trainer)
        self.prefix = metadata["prefix"]
        self.model = prepare_for_inference(load_seq2seq(model_directory), self.hardware)
        self.tokenizer = load_tokenizer(model_directory)

    def predict_rows(self, texts: Texts) -> list[dict[str, Any]]:
        if not (examples := self._normalize_inputs(texts)):
            return []
        encoded = encode_examples(
            self.tokenizer, add_prefix(self.prefix, examples), self.tokenizer.model_max_length
        )
        self.num_truncated += encoded.num_truncated
        sources = list(map(np.array, encoded.input_ids))
        with self.hardware.autocast():
            outputs = generate_texts(self.model, self.tokenizer, sources, self.hardware.micro_batch_tokens)
        return [{"prediction": text} for text in outputs]
