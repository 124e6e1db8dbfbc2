"""The predictor of the `frozen` learner."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.methods.frozen.model import HEAD_WEIGHTS_FILE, FeatureExtractor, ScalarMixHead
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata, find_backbone


class FrozenPredictor(LabelPredictor):
    """Runs a `ScalarMixHead` on the features of the backbone in `model_directory`."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        super().__init__(metadata, metadata["labels"])
        self.model_directory = model_directory
        self.trainer = trainer
        self.cached_features: Mapping[Example, np.ndarray] = {}
        weights = load_file(model_directory / HEAD_WEIGHTS_FILE)
        layer_count, hidden_size = weights["centre"].shape
        self.head = ScalarMixHead(layer_count, hidden_size, len(weights["output.bias"])).eval()
        self.head.load_state_dict(weights)

    @cached_property
    def feature_extractor(self) -> FeatureExtractor:
        """Loaded on first use, because an evaluation with cached features does not need the backbone."""
        backbone_directory = find_backbone(self.model_directory)
        return FeatureExtractor(
            backbone_directory, self.metadata["max_length"], self.metadata["long_texts"], self.trainer
        )

    def start_evaluation(self, split: Split, **options: Any) -> None:
        """Use the stored features of `split` in the file `options["features"]`, if there is one."""
        if features_path := options.get("features"):
            self.cached_features = dict(zip(split.texts, np.load(features_path, mmap_mode="r"), strict=True))

    @torch.inference_mode()
    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        if self.cached_features:
            features = np.stack([self.cached_features[example] for example in examples])
        else:
            features, truncated_count = self.feature_extractor.extract_features(examples)
            self.num_truncated += truncated_count
        return self.head(torch.from_numpy(features)).numpy()
