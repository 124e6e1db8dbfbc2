"""LoRA and new words, through chains, a resume and export."""

import copy
import signal
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lit_adapt
from lit_adapt import interrupts
from lit_adapt.config.loader import load_config
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.forward import compute_vocabulary_logits
from lit_adapt.nn.pretrained import load_language_model
from lit_adapt.training.module import BaseModule
from tests.support.factories import make_model, make_texts, save_model
from tests.support.reference_models import make_random_sequences

SMALL_VOCABULARY_SIZES = {"bert": 60, "roberta": 280, "gpt2": 280, "llama": 280, "t5": 40}


def load_saved_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "electra", "gpt2", "llama"])
def test_merging_keeps_the_logits_and_changes_only_projections_and_new_tokens(family, device):
    original_model = make_model(family).to(device)
    module = lit_adapt.MLMAdaptModule(
        copy.deepcopy(original_model), lit_adapt.MLMStep(lora_rank=2), new_tokens=[7, 8]
    )
    tokens = pack_sequences([*make_random_sequences(), [0, 7, 8, 2]]).to(device)
    indices = torch.arange(len(tokens.input_ids), device=device)
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    torch.nn.functional.cross_entropy(
        compute_vocabulary_logits(module.model, tokens, indices), tokens.input_ids
    ).backward()
    optimizer.step()
    adapted_logits = compute_vocabulary_logits(module.model, tokens, indices)
    module.finish()

    torch.testing.assert_close(
        compute_vocabulary_logits(module.model, tokens, indices), adapted_logits, rtol=0, atol=1e-5
    )
    initial_weights = original_model.state_dict()
    trained_weights = module.model.state_dict()
    assert list(initial_weights) == list(trained_weights)
    changed_names = [
        name for name in initial_weights if not torch.equal(initial_weights[name], trained_weights[name])
    ]
    assert all(initial_weights[name].ndim == 2 and "position" not in name for name in changed_names)
    assert len(changed_names) >= 8
    is_row_changed = (
        original_model.get_input_embeddings().weight != module.model.get_input_embeddings().weight
    ).any(dim=1)
    assert is_row_changed.nonzero().flatten().tolist() == [7, 8]


def test_lora_raises_only_the_default_learning_rate():
    steps = load_config(None, ["steps.dapt.lora_rank=4", "steps.finetune={lora_rank: 4, lr: 2e-4}"]).steps
    assert (steps["dapt"].lr, steps["not_dapt"].lr, steps["tapt"].lr, steps["finetune"].lr) == (
        1e-3,
        1e-3,
        1e-4,
        2e-4,
    )


@pytest.mark.parametrize("family", SMALL_VOCABULARY_SIZES)
def test_new_words_are_single_tokens_that_start_from_their_subwords(project_directory, family):
    save_model(
        "other",
        family,
        max_vocabulary_size=SMALL_VOCABULARY_SIZES[family],
        vocab_size=SMALL_VOCABULARY_SIZES[family] + 10,
    )
    results = lit_adapt.train(
        None, ["model=other", "domain.files=domain.txt", "steps.dapt={new_words: 12, max_steps: 1}"]
    )
    stage = results["stages"][0]
    texts = Path("domain.txt").read_text().splitlines()
    old_tokenizer, new_tokenizer = map(
        transformers.AutoTokenizer.from_pretrained, ("other", results["arms"]["dapt"]["model"])
    )
    original_token_count, extended_token_count = (
        sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
        for tokenizer in (old_tokenizer, new_tokenizer)
    )
    assert stage["tokens_saved"] == pytest.approx(1 - extended_token_count / original_token_count, abs=0.002)
    assert (stage["new_words"], stage["tokens_saved"] > 0.2) == (12, True)
    assert old_tokenizer.get_vocab().items() <= new_tokenizer.get_vocab().items()
    assert new_tokenizer.batch_decode(new_tokenizer(texts)["input_ids"]) == old_tokenizer.batch_decode(
        old_tokenizer(texts)["input_ids"]
    )

    embeddings = (
        transformers.AutoModel.from_pretrained(Path(stage["dir"], "model")).get_input_embeddings().weight
    )
    for word in stage["words"]:
        subword_ids, (token_id,) = (
            tokenizer(word, add_special_tokens=False)["input_ids"]
            for tokenizer in (old_tokenizer, new_tokenizer)
        )
        assert len(subword_ids) > 1
        torch.testing.assert_close(embeddings[token_id], embeddings[subword_ids].mean(dim=0))


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
@pytest.mark.slow
def test_lora_and_new_words_survive_a_chain_a_resume_and_export(base_overrides, monkeypatch, family):
    save_model("other", family, max_vocabulary_size=280, vocab_size=280)
    settings = [
        *base_overrides,
        "model=other",
        "arms=[dapt+tapt]",
        "steps.dapt.new_words=8",
        "steps.tapt.new_words=4",
    ]
    settings += [
        f"steps.{step}={{lora_rank: 2, max_steps: 4, lr: 1e-2}}" for step in ("dapt", "tapt", "finetune")
    ]
    trained_models = []
    original_finish = BaseModule.finish

    def record_model(module):
        trained_models.append(copy.deepcopy(module.model).eval().cpu())
        original_finish(module)

    monkeypatch.setattr(BaseModule, "finish", record_model)
    uninterrupted_directory = lit_adapt.train(
        None, [*settings, "cache_dir=uninterrupted", "run_dir=uninterrupted-run"]
    )["arms"]["dapt+tapt"]["model"]

    def interrupt_at_update_2(module, *_):
        if module.global_step == 2:
            interrupts.record_signal(signal.SIGTERM)

    monkeypatch.setattr(lightning.LightningModule, "on_train_batch_end", interrupt_at_update_2)
    for _ in range(3):
        with pytest.raises(interrupts.Interrupted):
            lit_adapt.train(None, settings)
    resumed_directory = lit_adapt.train(None, settings)["arms"]["dapt+tapt"]["model"]
    torch.testing.assert_close(
        load_saved_weights(resumed_directory), load_saved_weights(uninterrupted_directory), rtol=0, atol=0
    )

    model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
        resumed_directory, output_loading_info=True
    )
    inputs = transformers.AutoTokenizer.from_pretrained(resumed_directory)(
        make_texts(9, 8), padding=True, return_tensors="pt"
    )
    assert not any(loading_info.values())
    assert inputs["input_ids"].max() >= 280
    assert any("lora" in name for name in trained_models[2].state_dict())
    torch.testing.assert_close(model(**inputs).logits, trained_models[2](**inputs).logits, rtol=0, atol=1e-5)
    expected = model(**inputs).logits.softmax(dim=1).detach().numpy()
    np.testing.assert_allclose(
        lit_adapt.load(resumed_directory).predict_proba(make_texts(9, 8)), expected, atol=1e-5
    )


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_an_untied_head_keeps_its_old_rows_under_new_words_and_lora(project_directory, family):
    embedding_count = SMALL_VOCABULARY_SIZES[family] + 10
    save_model(
        "other",
        family,
        max_vocabulary_size=SMALL_VOCABULARY_SIZES[family],
        vocab_size=embedding_count,
        tie_word_embeddings=False,
    )
    initial_weights = load_saved_weights("other") | {"lm_head.weight": torch.randn(embedding_count, 32)}
    save_file(initial_weights, "other/model.safetensors")
    settings = [
        "model=other",
        "domain.files=domain.txt",
        "steps.dapt={new_words: 20, max_steps: 2, lora_rank: 2}",
    ]
    directory = lit_adapt.train(None, settings)["arms"]["dapt"]["model"]
    model = load_language_model(directory)
    original_vocabulary_size = len(transformers.AutoTokenizer.from_pretrained("other"))
    assert len(model.lm_head.weight) > embedding_count
    assert torch.equal(
        model.lm_head.weight[:original_vocabulary_size],
        initial_weights["lm_head.weight"][:original_vocabulary_size],
    )
    assert not torch.allclose(
        model.lm_head.weight[original_vocabulary_size:],
        model.get_input_embeddings().weight[original_vocabulary_size:],
        atol=0.1,
    )
    assert not getattr(model.config, "scale_decoder_outputs", False)
