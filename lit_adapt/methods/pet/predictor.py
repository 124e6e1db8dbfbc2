"""Zero-shot classification with a masked LM and calibrated prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.datasets.split import Split
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.methods.pet.prompt import Prompt
from lit_adapt.metrics.scores import METRICS, compute_label_statistics
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import load_masked_lm, load_tokenizer
from lit_adapt.predictors.base import Example, LabelPredictor
from lit_adapt.predictors.layout import PredictorMetadata, find_backbone

_FORMAT = 1
_PROMPTS_FILE = "prompts.json"


def save_prompts(model_directory: Path, prompt_arguments: list[dict[str, Any]]) -> None:
    """Write the keyword arguments of each `Prompt` to `model_directory`."""
    write_json(model_directory / _PROMPTS_FILE, {"format": _FORMAT, "prompts": prompt_arguments})


class ZeroShotPredictor(LabelPredictor):
    """Predicts from the mean of the label scores of its prompts."""

    def __init__(self, model_directory: Path, metadata: PredictorMetadata, trainer: TrainerConfig) -> None:
        self.hardware = choose_hardware(trainer)
        backbone_directory = find_backbone(model_directory)
        self.model = load_masked_lm(backbone_directory).to(self.hardware.device)
        tokenizer = load_tokenizer(backbone_directory)
        prompt_arguments = read_versioned_json(model_directory / _PROMPTS_FILE, _FORMAT)["prompts"]
        self.prompts = [Prompt(tokenizer, **arguments) for arguments in prompt_arguments]
        self._prompt_names = _format_prompt_names(prompt_arguments)
        self._prompt_predictions: list[np.ndarray] | None = None
        """During an evaluation, the (prompts, examples) label ids of each call."""
        super().__init__(metadata, self.prompts[0].labels)

    def compute_logits(self, examples: Sequence[Example]) -> np.ndarray:
        stores = [prompt.encode(examples) for prompt in self.prompts]
        self.num_truncated += max(store.num_truncated for store in stores)
        scores = np.stack(
            [
                prompt.predict_scores(self.model, store, self.hardware)
                for prompt, store in zip(self.prompts, stores, strict=True)
            ]
        )
        if self._prompt_predictions is not None:
            self._prompt_predictions.append(scores.argmax(axis=2))
        return scores.mean(axis=0)

    def start_evaluation(self, split: Split, **options: Any) -> None:
        self._prompt_predictions = []

    def summarize_evaluation(self, split: Split) -> dict[str, Any]:
        """Return the metrics of each prompt alone on `split`."""
        targets = split.encode_targets(self.labels)
        entries = []
        for name, predictions in zip(
            self._prompt_names, np.hstack(self._prompt_predictions or []), strict=True
        ):
            statistics = compute_label_statistics(targets, predictions)
            scores = {metric_name: metric(statistics) for metric_name, metric in METRICS[split.type].items()}
            entries.append({"pattern": name} | scores)
        return {"patterns": entries}


def _format_prompt_names(prompt_arguments: Sequence[dict[str, Any]]) -> list[str]:
    """Return each prompt's pattern, followed by its label words if another prompt has the same pattern."""
    patterns = [arguments["pattern"] for arguments in prompt_arguments]
    return [
        f"{pattern} with {'/'.join(words[0] for words in arguments['verbalizer'].values())}"
        if patterns.count(pattern) > 1
        else pattern
        for pattern, arguments in zip(patterns, prompt_arguments, strict=True)
    ]
