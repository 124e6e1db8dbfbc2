"""Teachers' probabilities for each window, and a training dataset that has them as its targets.

A tagger's are (words, tags). A reader's are (tokens, 2): its start and its end distribution.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from lit_adapt.data.base import BatchDataset
from lit_adapt.formats.spans.records import Span
from lit_adapt.methods.classification.data import InputNoise
from lit_adapt.methods.self_training.soft_labels import sharpen_probabilities
from lit_adapt.methods.spans.data import ReaderDataset, TaggingDataset
from lit_adapt.methods.spans.decoding import Candidates
from lit_adapt.methods.spans.predictor import ReaderPredictor, TaggerPredictor
from lit_adapt.methods.spans.reader import arrange_answer_logits, compute_answer_logits, find_answer_positions
from lit_adapt.methods.spans.tagging import decode_entities
from lit_adapt.methods.spans.windows import WindowBatch, Windows
from lit_adapt.nn.batch import MicroBatch, PackedBatch

_MIN_PROBABILITY = 1e-30  # keeps the logarithm finite

type Teacher = TaggerPredictor | ReaderPredictor


def predict_probabilities(teacher: Teacher, windows: Windows) -> list[np.ndarray]:
    """Return the probabilities of `teacher` for each of `windows`."""
    forward = (
        teacher.compute_log_probs if isinstance(teacher, TaggerPredictor) else partial(_run_reader, teacher)
    )
    log_probs = teacher.map_windows(forward, windows)
    return [np.exp(log_probs[index]) for index in range(len(windows))]


def _run_reader(teacher: ReaderPredictor, tokens: PackedBatch, batch: WindowBatch) -> dict[int, np.ndarray]:
    outputs = [
        compute_answer_logits(model, tokens, batch).by_token.softmax(dim=-1) for model in teacher.models
    ]
    log_probs = tokens.unpad(torch.stack(outputs).mean(dim=0).mT).log().cpu().split(tokens.lengths)
    return {
        index: window_log_probs.numpy()
        for index, window_log_probs in zip(batch.indices, log_probs, strict=True)
    }


def average_probabilities(
    by_teacher: Sequence[Sequence[np.ndarray]], weights: Sequence[float]
) -> list[np.ndarray]:
    """Return each window's mean of the probabilities `by_teacher`, with the teachers' `weights`."""
    return [
        np.average(window_probabilities, axis=0, weights=weights)
        for window_probabilities in zip(*by_teacher, strict=True)
    ]


def decode_probabilities(
    teacher: Teacher, windows: Windows, probabilities: Sequence[np.ndarray]
) -> list[list[Span]]:
    """Return each row's spans from the `probabilities` of `windows`, decoded as `teacher` does."""
    log_probs = [
        np.log(window_probabilities.clip(min=_MIN_PROBABILITY)) for window_probabilities in probabilities
    ]
    if isinstance(teacher, TaggerPredictor):
        return decode_entities(windows, dict(enumerate(log_probs)), teacher.tags)

    def select_answers(tokens: PackedBatch, batch: WindowBatch) -> Candidates:
        logits = torch.from_numpy(
            np.concatenate([log_probs[index] for index in batch.indices], dtype=np.float32)
        )
        outputs = arrange_answer_logits(logits.to(tokens.input_ids.device), tokens, batch)
        return teacher.decoder.select_answers([outputs], batch)

    return teacher.decoder.decode_spans(windows, teacher.map_windows(select_answers, windows))


class StudentDataset(BatchDataset):
    """`dataset` with `input_noise`, and with distributions as its targets.

    They are the `soft_labels` of a window, by its index, sharpened by `temperature`. Other windows keep their
    own targets, as one-hot rows. `tag_count` is the number of a tagger's outputs.
    """

    def __init__(
        self,
        dataset: TaggingDataset | ReaderDataset,
        soft_labels: Mapping[int, np.ndarray],
        temperature: float,
        input_noise: InputNoise,
        tag_count: int = 0,
    ) -> None:
        super().__init__(dataset.store, dataset.indices, dataset.micro_batch_tokens)
        self.dataset = dataset
        self.soft_labels = soft_labels
        self.temperature = temperature
        self.input_noise = input_noise
        self.tag_count = tag_count
        if input_noise.mask_id is not None:
            self.extra_token_ids = [input_noise.mask_id]

    def collate(self, indices: np.ndarray, epoch: int) -> MicroBatch:
        micro_batch = self.dataset.collate(indices, epoch)
        sequences = zip(micro_batch.tokens.split_sequences(), indices, strict=True)
        masked_ids = [self.input_noise(token_ids, epoch, index)[0] for token_ids, index in sequences]
        tokens = micro_batch.tokens._replace(input_ids=torch.from_numpy(np.concatenate(masked_ids)))
        if isinstance(self.dataset, TaggingDataset):
            targets = F.one_hot(micro_batch.targets, self.tag_count).float()
            word_counts = [length - 1 for length in micro_batch.details.slots.lengths]
            for index, window_targets in zip(indices, targets.split(word_counts), strict=True):
                if index in self.soft_labels:
                    window_targets[:] = self._sharpen_labels(self.soft_labels[index])
            return micro_batch._replace(tokens=tokens, targets=targets)
        details = micro_batch.details
        targets = F.one_hot(find_answer_positions(details.batch, details.gold), max(tokens.lengths)).float()
        for index, window_targets, length in zip(indices, targets, tokens.lengths, strict=True):
            # A window without the row's answer keeps "no answer". A teacher trained only on answerable
            # questions would put its probability on a wrong span there.
            if index in self.soft_labels and self.dataset.gold_ranges[index]:
                window_targets[:, :length] = self._sharpen_labels(self.soft_labels[index].T)
        return micro_batch._replace(tokens=tokens, details=details._replace(gold=targets))

    def _sharpen_labels(self, probabilities: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(sharpen_probabilities(probabilities.astype(np.float32), self.temperature))
