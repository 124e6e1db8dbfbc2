"""Each pretraining objective: its targets, and its loss against plain transformers."""

import copy
import json
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lit_adapt
from lit_adapt import ClsFinetuneModule, DomainDataModule, FinetuneStep, MLMAdaptModule, MLMStep
from lit_adapt.data.masking import Masker, WordBoundaries, sample_spans
from lit_adapt.methods.pretraining.objectives import SpanCorrupter
from lit_adapt.nn.batch import MicroBatch, get_next_token_targets, pack_sequences
from lit_adapt.nn.families import get_family
from tests.support.factories import (
    DECODER_FAMILIES,
    make_config,
    make_model,
    make_texts,
    make_tokenizer,
    save_model,
)
from tests.support.reference_models import (
    assert_same_gradients,
    make_padded_inputs,
    make_random_sequences,
    pad_rows,
    perturb_weights,
)

TEXTS = make_texts(40, 7)
SMALL_VOCABULARY_SIZES = {"wordpiece": 60, "bpe": 280, "unigram": 40}


def make_documents(document_count, sentence_count=4):
    texts = [f"{text.capitalize()}!" for text in make_texts(document_count * sentence_count, 5)]
    return [texts[index : index + sentence_count] for index in range(0, len(texts), sentence_count)]


def make_first_micro_batch(store, tokenizer, device, **settings):
    data_module = DomainDataModule(
        store, tokenizer, MLMStep(**settings), held_out=store, micro_batch_tokens=10**6
    )
    (micro_batch,) = data_module.train[0, np.arange(min(len(store), 12))]
    return MicroBatch(*(field.to(device) if hasattr(field, "to") else field for field in micro_batch))


def compute_mean_loss(module, micro_batch):
    loss_sums = module.compute_loss_sum(micro_batch).reshape(-1)
    return sum(
        loss_sum / target_count
        for loss_sum, target_count in zip(loss_sums, micro_batch.count_targets(), strict=False)
    )


def make_padded_labels(micro_batch):
    labels = torch.full_like(micro_batch.tokens.input_ids, -100).index_put(
        (micro_batch.target_indices,), micro_batch.targets
    )
    return micro_batch.tokens.pad(labels, -100)


@pytest.mark.parametrize("masking", ["word", "span"])
def test_word_and_span_masking_have_transformers_loss(masking, device, tmp_path):
    tokenizer = make_tokenizer(max_vocabulary_size=280)
    reference = perturb_weights(make_model("roberta")).to(device)
    store = lit_adapt.tokenize_corpus(TEXTS, tokenizer, tmp_path, max_length=64)
    micro_batch = make_first_micro_batch(store, tokenizer, device, masking=masking)
    module = MLMAdaptModule(copy.deepcopy(reference))
    expected = reference(
        **make_padded_inputs(micro_batch.tokens.split_sequences(), device),
        labels=make_padded_labels(micro_batch),
    ).loss
    assert_same_gradients(module.model, compute_mean_loss(module, micro_batch), reference, expected)


def test_next_sentence_has_transformers_loss(device, tmp_path):
    tokenizer = make_tokenizer("wordpiece", token_types=True)
    reference = perturb_weights(transformers.BertForPreTraining(make_config("bert"))).to(device)
    store = lit_adapt.tokenize_documents(make_documents(12, 3), tokenizer, tmp_path, max_length=64)
    micro_batch = make_first_micro_batch(store, tokenizer, device, objective="next_sentence")
    module = MLMAdaptModule(copy.deepcopy(reference))
    expected = reference(
        **make_padded_inputs(micro_batch.tokens.split_sequences(), device),
        token_type_ids=micro_batch.tokens.pad(micro_batch.tokens.token_type_ids),
        labels=make_padded_labels(micro_batch),
        next_sentence_label=micro_batch.auxiliary_targets,
    ).loss
    assert set(micro_batch.auxiliary_targets.tolist()) == {0, 1}
    assert_same_gradients(module.model, compute_mean_loss(module, micro_batch), reference, expected)


@pytest.mark.parametrize("family", [*DECODER_FAMILIES, "gpt_neox"])
def test_a_packed_block_has_the_loss_of_its_separate_documents(family, device, tmp_path):
    tokenizer = make_tokenizer(style="decoder")
    reference = perturb_weights(make_model(family)).to(device)
    assert (get_family(reference) is not None) == (family in DECODER_FAMILIES)
    store = lit_adapt.tokenize_corpus(TEXTS[:4], tokenizer, tmp_path, max_length=64, packing="blocks")
    assert len(store) == 1
    documents = [np.array([*row, tokenizer.eos_token_id]) for row in tokenizer(TEXTS[:4])["input_ids"]]
    expected = reference(
        **make_padded_inputs(documents, device), labels=pad_rows(documents, -100, device)
    ).loss
    module = MLMAdaptModule(copy.deepcopy(reference))
    assert_same_gradients(
        module.model,
        compute_mean_loss(module, make_first_micro_batch(store, tokenizer, device)),
        reference,
        expected,
    )


def test_a_decoders_long_text_has_one_eos_token(tmp_path):
    tokenizer = make_tokenizer(style="decoder")
    store = lit_adapt.tokenize_corpus([" ".join(TEXTS)], tokenizer, tmp_path, max_length=16)
    assert store.tokens.tolist() == [*tokenizer(" ".join(TEXTS))["input_ids"], tokenizer.eos_token_id]
    assert set(store.lengths[:-1]) == {16}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("t5", {}), ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}), ("bart", {})],
)
def test_span_corruption_has_transformers_loss(family, changes, device, tmp_path):
    tokenizer = make_tokenizer("unigram", style="t5" if family == "t5" else "encoder")
    reference = make_model(family, **changes).to(device)
    store = lit_adapt.tokenize_corpus(TEXTS, tokenizer, tmp_path, max_length=64)
    micro_batch = make_first_micro_batch(store, tokenizer, device, objective="span_corruption", mask_rate=0.4)
    module = MLMAdaptModule(copy.deepcopy(reference))
    expected = reference(
        **make_padded_inputs(micro_batch.source.split_sequences(), device),
        labels=make_padded_labels(micro_batch),
    ).loss
    assert_same_gradients(module.model, compute_mean_loss(module, micro_batch), reference, expected)


def test_t5_dropout_has_the_variance_of_transformers():
    reference = make_model("t5", dropout=0.2)
    source, target = make_random_sequences([8, 4])
    module = MLMAdaptModule(copy.deepcopy(reference))
    tokens = pack_sequences([target] * 500)
    micro_batch = MicroBatch(
        tokens, tokens.input_ids, tokens.start_indices + 3, source=pack_sequences([source] * 500)
    )
    with torch.no_grad():
        expected = reference(torch.tensor(source).expand(500, -1), labels=torch.tensor(target).repeat(500, 1))
        ratio = module.compute_logits(micro_batch).std(dim=0).mean() / expected.logits[:, 3].std(dim=0).mean()
    assert ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_the_auxiliary_loss_adds_the_language_model_loss(family, device):
    language_model = perturb_weights(make_model(family)).to(device)
    reference = perturb_weights(make_model(family, "cls")).to(device)
    setattr(reference, reference.base_model_prefix, language_model.base_model)
    head = None if family == "gpt2" else language_model.get_output_embeddings().weight.detach()
    module = ClsFinetuneModule(copy.deepcopy(reference), FinetuneStep(lm_weight=0.5), lm_head=head).to(device)
    sequences = make_random_sequences()
    labels = torch.tensor([0, 2, 1, 1, 0], device=device)
    tokens = pack_sequences(sequences).to(device)
    inputs = make_padded_inputs(sequences, device)
    micro_batch = MicroBatch(tokens, labels, tokens.start_indices, False, *get_next_token_targets(tokens))
    expected = reference(**inputs, labels=labels).loss
    expected += 0.5 * language_model(**inputs, labels=pad_rows(sequences, -100, device)).loss
    assert_same_gradients(module.model, compute_mean_loss(module, micro_batch), reference, expected)


@given(st.integers(1, 80), st.floats(0, 1), st.integers(0, 99))
def test_spans_cover_the_count_and_are_never_adjacent(length, fraction, seed):
    masked_count = int(fraction * length)
    span_ids = sample_spans(length, masked_count, np.random.default_rng(seed))
    runs = [span_id for span_id, _ in groupby(span_ids.tolist())]
    assert (span_ids >= 0).sum() == masked_count
    assert [span_id for span_id in runs if span_id >= 0] == list(range(span_ids.max() + 1))
    assert all(-1 in runs[index : index + 2] for index in range(len(runs) - 1))


@pytest.mark.parametrize("scheme", SMALL_VOCABULARY_SIZES)
@pytest.mark.parametrize("unit", ["word", "span"])
def test_all_of_a_words_subwords_are_masked_or_none(scheme, unit):
    tokenizer = make_tokenizer(scheme, max_vocabulary_size=SMALL_VOCABULARY_SIZES[scheme])
    rng = np.random.default_rng(0)
    encoded = tokenizer(" ".join(make_texts(1000, 1)))
    masker = Masker(tokenizer, unit=unit)
    token_ids = np.array(encoded["input_ids"])
    word_ids = np.array(encoded.word_ids()[1:-1])
    assert len(word_ids) > 1.5 * word_ids.max()
    assert (
        WordBoundaries(tokenizer).find_word_starts(token_ids)[1:-1].tolist()
        == (np.diff(word_ids, prepend=-1) > 0).tolist()
    )

    corrupted_ids, is_selected = masker(token_ids, rng)
    masked_fractions = np.bincount(word_ids, is_selected[1:-1]) / np.bincount(word_ids)
    assert set(masked_fractions) == {0, 1}
    assert not is_selected[[0, -1]].any()
    assert masked_fractions.mean() == pytest.approx(0.15, abs=0.012)
    assert (corrupted_ids[is_selected] == tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.05)
    mean_run_length = np.mean([len(list(run)) for fraction, run in groupby(masked_fractions) if fraction])
    assert mean_run_length == pytest.approx(3 if unit == "span" else 1 / 0.85, abs=0.1)


@pytest.mark.parametrize("length", [1, 2, 7, 400])
def test_the_corrupted_text_and_its_target_reconstruct_the_original(length):
    tokenizer = make_tokenizer("unigram", style="t5")
    corrupter = SpanCorrupter(tokenizer)
    token_ids = np.r_[np.random.default_rng(0).integers(5, 30, length), 2]
    source, target = corrupter(token_ids, np.random.default_rng(1))
    sentinel_indices = np.flatnonzero(np.isin(target, corrupter.sentinel_ids))
    assert target[sentinel_indices].tolist() == corrupter.sentinel_ids[: len(sentinel_indices)].tolist()
    assert (sentinel_indices[0], target[-1]) == (0, 2)
    spans = {span[0]: span[1:].tolist() for span in np.split(target[:-1], sentinel_indices[1:])}
    assert [token for token_id in source for token in spans.get(token_id, [token_id])] == token_ids.tolist()
    assert sum(map(len, spans.values())) == max(1, round(0.15 * length))


def test_pairs_are_true_successors_or_from_another_document(tmp_path):
    tokenizer = make_tokenizer("wordpiece")
    documents = make_documents(200, 6)
    documents = [[sentence.lower().rstrip("!") for sentence in document] for document in documents]
    store = lit_adapt.tokenize_documents(documents, tokenizer, tmp_path, max_length=40)
    joined_documents = [" ".join(document) for document in documents]
    assert " ".join(
        tokenizer.decode(store[index], skip_special_tokens=True) for index in range(len(store))
    ) == " ".join(joined_documents)

    data_module = DomainDataModule(
        store, tokenizer, MLMStep(objective="next_sentence", mask_rate=1e-9), held_out=store
    )
    labels = []
    for index in np.flatnonzero(store.pairs[:, 1]):
        micro_batch = data_module.train.collate(np.array([index]), 0)
        token_ids = micro_batch.tokens.input_ids
        token_types = micro_batch.tokens.token_type_ids
        assert token_ids[token_types == 0][-1] == token_ids[-1] == tokenizer.sep_token_id
        assert len(token_ids) <= 40
        labels.append(micro_batch.auxiliary_targets.item())
        assert (
            tokenizer.decode(token_ids, skip_special_tokens=True) in joined_documents[store.pairs[index, 0]]
        ) != labels[-1]
    assert np.mean(labels) == pytest.approx(0.5, abs=0.07)


def test_documents_are_lines_or_runs_of_lines_and_give_the_same_model(project_directory):
    save_model("model", "bert")
    documents = make_documents(60)
    Path("lines.txt").write_text("\n".join(map(" ".join, documents)))
    Path("runs.txt").write_text("\n\n".join(map("\n".join, documents)))
    settings = ["model=model", "steps.dapt={objective: next_sentence, max_steps: 2}"]
    first_results, second_results = (
        lit_adapt.train(None, [*settings, f"domain.files={name}.txt"]) for name in ("lines", "runs")
    )
    assert (
        first_results["stages"][-1]["next_sentence_loss_after"]
        == second_results["stages"][-1]["next_sentence_loss_after"]
    )
    _, loading_info = transformers.AutoModelForPreTraining.from_pretrained(
        first_results["arms"]["dapt"]["model"], output_loading_info=True
    )
    assert not any(loading_info.values())


@pytest.mark.parametrize(
    ("family", "head"), [("gpt2", "CausalLM"), ("t5", "Seq2SeqLM"), ("bart", "Seq2SeqLM")]
)
def test_the_objective_follows_the_model_and_lowers_held_out_loss(project_directory, run_cli, family, head):
    save_model("other", family)
    settings = [
        "model=other",
        "domain.files=domain.txt",
        "steps.dapt={max_steps: 12, lr: 1e-2}",
        "run_dir=run",
    ]
    status, output, _ = run_cli("train", *settings)
    stage = json.loads(Path("run/results.json").read_text())["stages"][-1]
    assert (status, "perplexity" in output) == (0, family == "gpt2")
    assert stage["loss_after"] < stage["loss_before"] - 0.5
    if family == "gpt2":
        assert stage["perplexity_after"] == pytest.approx(np.exp(stage["loss_after"]))
    auto_class = getattr(transformers, f"AutoModelFor{head}")
    assert not any(auto_class.from_pretrained("run/models/dapt", output_loading_info=True)[1].values())


@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2", "t5"])
def test_freezing_leaves_the_embeddings_and_lower_layers_unchanged(base_overrides, family):
    save_model("start", family)
    settings = [
        "model=start",
        "task={train: null, dev: null, test: null}",
        "arms=[dapt]",
        "steps.dapt.freeze=0.5",
    ]
    results = lit_adapt.train(None, [*base_overrides, *settings])
    initial_weights, trained_weights = (
        load_file(f"{directory}/model.safetensors")
        for directory in ("start", results["arms"]["dapt"]["model"])
    )
    changed_names = [
        name
        for name in initial_weights
        if not torch.equal(initial_weights[name], trained_weights[name]) and "decoder.block" not in name
    ]
    assert not [
        name
        for name in changed_names
        if re.search(
            r"embeddings|wte|shared|(layers?|h|block)\.0\.",
            name.replace(".layer.", ".sub.") if family == "t5" else name,
        )
    ]
    assert any(re.search(r"(layers?|h|block)\.1\.", name) for name in changed_names)
