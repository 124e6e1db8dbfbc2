"""The seq2seq LightningModule on a transformers collator's batches."""

import lightning
import torch
import transformers

from lit_adapt import Seq2SeqModule, Seq2SeqStep
from lit_adapt.methods.seq2seq.generation import configure_generation
from tests.support.factories import make_model, make_tokenizer


def test_validation_scores_generated_texts_against_the_decoded_labels():
    tokenizer = make_tokenizer(style="t5")
    model = make_model("t5")
    configure_generation(model, 8, 1)
    rows = [tokenizer("the old bread", text_target="bread"), tokenizer("moon", text_target="the moon")]
    loader = torch.utils.data.DataLoader(rows, 2, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer))
    module = Seq2SeqModule(model, tokenizer, Seq2SeqStep(lr=1e-2))
    trainer = lightning.Trainer(
        max_epochs=40, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    assert trainer.validate(module, loader, verbose=False)[0]["val_rougeL"] < 1
    trainer.fit(module, loader)
    assert trainer.validate(module, loader, verbose=False)[0]["val_rougeL"] == 1
