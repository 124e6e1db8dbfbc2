"""The base module for objectives that predict tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lit_adapt.nn.batch import (
    IGNORE_INDEX,
    MicroBatch,
    get_attention_mask,
    make_seq2seq_batch,
    pack_padded_inputs,
)
from lit_adapt.nn.forward import compute_vocabulary_logits, select_kernels
from lit_adapt.nn.kernels.cross_entropy import compute_vocabulary_loss_sum
from lit_adapt.nn.pretrained import resolve_objective
from lit_adapt.training.module import BaseModule


class LanguageModule(BaseModule):
    """Trains an encoder, a decoder or an encoder-decoder to predict the target tokens of each micro-batch."""

    label_level = "token"

    def compute_logits(self, micro_batch: MicroBatch) -> Tensor:
        """Return the (targets, vocab_size) logits of `micro_batch`."""
        tokens = micro_batch.tokens
        if micro_batch.source:  # the decoder's input is its targets, shifted right
            start_token_id = self.model.generation_config.decoder_start_token_id
            input_ids = torch.where(tokens.positions == 0, start_token_id, tokens.input_ids.roll(1))
            tokens = tokens._replace(input_ids=input_ids)
        return compute_vocabulary_logits(self.model, tokens, micro_batch.target_indices, micro_batch.source)

    def compute_loss_sum(self, micro_batch: MicroBatch) -> Tensor:
        return compute_vocabulary_loss_sum(self.compute_logits(micro_batch), micro_batch.targets)

    def predict_padded_batch(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the most probable token ids. An encoder-decoder generates them."""
        if not self.model.config.is_encoder_decoder:
            return super().predict_padded_batch(inputs)
        with select_kernels(self.model):
            return self.model.generate(inputs["input_ids"], attention_mask=get_attention_mask(inputs).long())

    def convert_padded_batch(self, inputs: Mapping[str, Tensor]) -> MicroBatch:
        objective = resolve_objective(self.model.config)
        if objective == "span_corruption":
            targets = [row[row != IGNORE_INDEX] for row in inputs["labels"].cpu().numpy()]
            return make_seq2seq_batch(pack_padded_inputs(inputs).split_sequences(), targets)
        if objective == "causal":  # transformers' labels are not shifted
            labels = inputs["labels"].masked_fill(~get_attention_mask(inputs), IGNORE_INDEX)
            labels[:, 0] = IGNORE_INDEX
            return super().convert_padded_batch({**inputs, "labels": labels.roll(-1, dims=1)})
        micro_batch = super().convert_padded_batch(inputs)
        if "next_sentence_label" not in inputs:
            return micro_batch
        return micro_batch._replace(
            auxiliary_targets=inputs["next_sentence_label"].flatten(),
            auxiliary_indices=micro_batch.tokens.start_indices,
        )
