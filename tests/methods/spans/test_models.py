"""Windows, taggers and readers, against plain transformers and unoptimised reference forms."""

import copy
import itertools

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lightning.fabric.utilities import move_data_to_device
from tokenizers import normalizers, pre_tokenizers

import lit_adapt
from lit_adapt import ReaderDataModule, ReaderModule, Span, SpanRecord, TaggingDataModule, TaggingModule
from lit_adapt.formats.spans.records import build_records
from lit_adapt.methods.spans.config import QAStep, TaggingStep
from lit_adapt.methods.spans.data import schedule_sources
from lit_adapt.methods.spans.decoding import select_threshold
from lit_adapt.methods.spans.match_head import MatchHead
from lit_adapt.methods.spans.reader import SpanScorer, compute_span_logits, save_reader
from lit_adapt.methods.spans.reweighting import compute_similarity_weights
from lit_adapt.methods.spans.segmentation import Segmentation
from lit_adapt.methods.spans.tagging import decode_entities, decode_viterbi, encode_gold_tags, make_tag_names
from lit_adapt.methods.spans.windows import Windows
from lit_adapt.predictors.layout import write_metadata
from tests.support.factories import ENCODER_FAMILIES, make_config, make_texts, make_tokenizer
from tests.support.reference_models import assert_same_gradients, make_padded_inputs, perturb_weights
from tests.support.span_factories import make_entity_rows, make_question_rows

TOKENIZERS = {
    scheme: make_tokenizer(scheme, scheme == "wordpiece", max_vocabulary_size=vocabulary_size)
    for scheme, vocabulary_size in (("wordpiece", 60), ("bpe", 280), ("unigram", 40))
}
TOKENIZERS["wordpiece"].backend_tokenizer.normalizer = normalizers.BertNormalizer()
TOKENIZERS["bpe"].backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TAGS = make_tag_names(["food", "space", "sport"])
QUERIES = {"food": "old soup", "sport": "new"}
WORD = st.sampled_from(["bread", "moon", "\u200b", "é", "(", "x" * 90, "星", "</s>"])
WHITESPACE = st.sampled_from([" ", "  ", "\n", " \r\n\t", "\u00a0"])


def make_entity_records(row_count, queries=None):
    rows = make_entity_rows(row_count, 0)
    gold = [[Span(*entity) for entity in row["entities"]] for row in rows]
    return build_records([(row["text"],) for row in rows], gold, queries)


def make_reader(family="roberta"):
    config = make_config(family, qa_dropout=0.0)
    return perturb_weights(transformers.AutoModelForQuestionAnswering.from_config(config))


def get_padded_inputs(micro_batch, device):
    inputs = make_padded_inputs(micro_batch.tokens.split_sequences(), device)
    if (token_types := micro_batch.tokens.token_type_ids) is not None:
        inputs["token_type_ids"] = micro_batch.tokens.pad(token_types)
    return inputs


@pytest.mark.parametrize("scheme", TOKENIZERS)
@given(st.lists(st.tuples(WHITESPACE, WORD, st.booleans()), max_size=40), st.integers(16, 40))
def test_gold_tags_decode_to_the_gold_spans(scheme, words, max_length):
    """Every word gets one prediction, also past `max_length` and where it yields no token."""
    text = ""
    gold = []
    for whitespace, word, is_entity in words:
        text += whitespace + word
        gold += [(len(text) - len(word), len(text), "food")] * is_entity
    record = SpanRecord("", text, tuple(Span(*entity) for entity in gold), "tags")
    windows = Windows(TOKENIZERS[scheme], [record], max_length, Segmentation())
    assert windows.lengths.tolist() == [len(windows[index]) for index in range(len(windows))]
    assert windows.lengths.max() <= max_length
    tag_ids = {tag: tag_id for tag_id, tag in enumerate(TAGS)}
    log_probs = {
        index: np.eye(len(TAGS))[encode_gold_tags(window, tag_ids)] - 1
        for index, window in enumerate(windows.items)
    }
    assert [span[:3] for span in decode_entities(windows, log_probs, TAGS)[0]] == gold


@pytest.mark.parametrize("scheme", TOKENIZERS)
def test_windows_equal_the_tokenizers_encoding_of_the_raw_text(scheme):
    """Each word after the first must retain its leading-space token."""
    tokenizer = TOKENIZERS[scheme]
    text = make_texts(1, 0)[0]
    windows = Windows(tokenizer, [SpanRecord("", text), SpanRecord("old soup", text)], 128, Segmentation())
    expected = [tokenizer(text), tokenizer("old soup", text)]
    assert [windows[index].tolist() for index in (0, 1)] == [encoded["input_ids"] for encoded in expected]
    if scheme == "wordpiece":
        token_types = [row.tolist() for row in windows.get_token_types([0, 1])]
        assert token_types == [encoded["token_type_ids"] for encoded in expected]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(16, 200), st.randoms())
def test_prompts_contain_every_query_once_and_fit_in_max_length(query_lengths, max_length, rng):
    tokenizer = TOKENIZERS["wordpiece"]
    queries = {
        str(index): " ".join(rng.choices(["old", "new"], k=length))
        for index, length in enumerate(query_lengths)
    }
    records = make_entity_records(2, queries)
    windows = Windows(tokenizer, records, max_length, Segmentation())
    prompts = [window.record_indices for window in windows.items if window.words.start == 0]
    assert list(itertools.chain(*prompts)) == list(range(len(records)))
    orders = [rng.sample(range(length := len(window.record_indices)), length) for window in windows.items]
    tokens, batch = windows.make_batch(np.arange(len(windows)), orders)
    assert tokens.lengths == windows.lengths.tolist()
    assert max(tokens.lengths) <= max_length
    for window, token_ids, ranges in zip(
        windows.items, tokens.split_sequences(), batch.query_ranges, strict=True
    ):
        for index, (start, end) in zip(window.record_indices, ranges, strict=False):
            expected = tokenizer(records[index].query, add_special_tokens=False)["input_ids"]
            assert token_ids[start:end].tolist() == expected[: max_length // 2 - 3]


@given(st.integers(0, 999))
def test_viterbi_finds_the_best_valid_sequence(seed):
    tags = make_tag_names(["a", "b"])
    log_probs = np.random.default_rng(seed).normal(size=(4, 5))

    def is_valid(path):
        names = ["O", *(tags[tag_id] for tag_id in path)]
        return all(
            tag[0] != "I" or previous_tag[2:] == tag[2:] for previous_tag, tag in itertools.pairwise(names)
        )

    paths = filter(is_valid, itertools.product(range(5), repeat=4))
    assert decode_viterbi(log_probs, tags) == list(
        max(paths, key=lambda path: log_probs[range(4), path].sum())
    )


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_tagging_loss_equals_that_of_transformers(family, device):
    config = make_config(family, id2label=dict(enumerate(TAGS)))
    reference = perturb_weights(transformers.AutoModelForTokenClassification.from_config(config)).to(device)
    (record,) = make_entity_records(1)
    tokenizer = make_tokenizer(max_vocabulary_size=280)
    (micro_batch,) = move_data_to_device(
        TaggingDataModule(tokenizer, TAGS, [record]).train[0, np.arange(1)], device
    )
    encoded = tokenizer(record.context)
    labels = []
    for previous_word, word in itertools.pairwise([None, *encoded.word_ids()]):
        end = None if word in (None, previous_word) else encoded.word_to_chars(word).end
        span = next((span for span in record.spans if end and span.start < end <= span.end), None)
        prefix = "I" if span and " " in record.context[span.start : end] else "B"
        labels.append(TAGS.index(f"{prefix}-{span.label}") if span else 0 if end else -100)
    expected = reference(
        **get_padded_inputs(micro_batch, device), labels=torch.tensor([labels], device=device)
    ).loss
    module = TaggingModule(copy.deepcopy(reference)).to(device)
    actual = module.compute_loss_sum(micro_batch) / len(micro_batch.targets)
    assert_same_gradients(module.model, actual, reference, expected)


@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_answer_loss_equals_that_of_transformers_on_unpadded_rows(family, device):
    reference = make_reader(family).to(device)
    tokenizer = make_tokenizer("wordpiece", family in ("bert", "electra"))
    rows = make_question_rows(6, 0, unanswerable=True)
    gold = [
        [
            Span(answer["answer_start"], answer["answer_start"] + len(answer["text"]))
            for answer in row["answers"]
        ]
        for row in rows
    ]
    records = build_records([(row["question"], row["context"]) for row in rows], gold, None)
    micro_batch = move_data_to_device(
        ReaderDataModule(tokenizer, [records]).train.collate(np.arange(6), 0), device
    )
    expected = 0
    for row, spans in zip(rows, gold, strict=True):
        encoded = tokenizer(row["question"], row["context"], return_tensors="pt").to(device)
        positions = [
            encoded.char_to_token(0, offset, 1) for span in spans for offset in (span.start, span.end - 1)
        ]
        start, end = torch.tensor(positions or [0, 0], device=device)[:, None]
        expected += reference(**encoded, start_positions=start, end_positions=end).loss
    module = ReaderModule(copy.deepcopy(reference))
    assert_same_gradients(module.model, module.compute_loss_sum(micro_batch) / 6, reference, expected / 6)


def compute_reference_span_logits(model, tokenizer, records, max_words):
    """Return the logits and targets of one row's `records`, span by span. Each word must be one token."""
    prompt = f" {tokenizer.sep_token} ".join(record.query for record in records)
    encoded = tokenizer(prompt, records[0].context, return_tensors="pt").to(model.device)
    states = model(**encoded, output_hidden_states=True).hidden_states[-1][0]
    word_indices = [index for index, sequence_id in enumerate(encoded.sequence_ids()) if sequence_id == 1]
    scorer = model.span_scorer
    logits = []
    targets = []
    query_start = 1
    for record in records:
        query_end = query_start + len(record.query.split())
        query = scorer.query(states[query_start:query_end].mean(dim=0))
        query_start = query_end + 1
        for first_index, last_index in itertools.combinations_with_replacement(word_indices, 2):
            if last_index - first_index < max_words:
                span = scorer.first_word(states[first_index]) + scorer.last_word(states[last_index])
                span = span + scorer.inner_words(states[first_index : last_index + 1].mean(dim=0))
                logits.append(
                    F.gelu(span + scorer.length_embeddings[last_index - first_index]) @ query / 4
                    + scorer.bias
                )
                offsets = encoded.token_to_chars(first_index).start, encoded.token_to_chars(last_index).end
                targets.append(float(offsets in [gold[:2] for gold in record.spans]))
    return torch.stack(logits), torch.tensor(targets, device=model.device)


def compute_reference_loss(loss, logits, targets):
    """Return `loss` as Li et al. (2020) implement it: squared denominator, smoothing 1 and alpha 0.01."""
    if loss == "cross_entropy":
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    probabilities = logits.sigmoid()
    if loss == "dsc":
        probabilities = (1 - probabilities) ** 0.01 * probabilities
    return 1 - (2 * probabilities @ targets + 1) / (probabilities @ probabilities + targets @ targets + 1)


@pytest.mark.parametrize(
    ("loss", "max_words"), [("cross_entropy", 5), ("cross_entropy", 1), ("dice", 5), ("dsc", 5)]
)
def test_mention_loss_equals_the_span_by_span_form(loss, max_words, device):
    reference = make_reader()
    reference.span_scorer = SpanScorer(32, 0.1)
    torch.nn.init.normal_(reference.span_scorer.length_embeddings)
    reference.to(device)
    records = make_entity_records(3, QUERIES)
    tokenizer = make_tokenizer("wordpiece")
    dataset = ReaderDataModule(tokenizer, [records], records).validation
    expected = sum(
        compute_reference_loss(
            loss, *compute_reference_span_logits(reference, tokenizer, row_records, max_words)
        )
        for row_records in itertools.batched(records, len(QUERIES))
    )
    expected = expected + 0 * sum(weight.sum() for weight in reference.qa_outputs.parameters())
    module = ReaderModule(copy.deepcopy(reference), QAStep(loss=loss, max_span_words=max_words))
    actual = module.compute_loss_sum(move_data_to_device(dataset.collate(np.arange(3), 0), device))
    assert_same_gradients(module.model, actual / 3, reference, expected / 3)


@pytest.mark.parametrize("loss", ["focal", "dice", "dsc", "tversky"])
def test_each_loss_is_independent_of_batching(loss):
    model = make_reader()
    model.span_scorer = SpanScorer(32, 0.1)
    module = ReaderModule(model, QAStep(loss=loss))
    mentions = make_entity_records(4, QUERIES)
    for records in (mentions, [record._replace(kind="answer") for record in mentions]):
        dataset = ReaderDataModule(make_tokenizer(), [records]).train
        expected = sum(module.compute_loss_sum(dataset.collate(np.array([index]), 0)) for index in range(4))
        torch.testing.assert_close(module.compute_loss_sum(dataset.collate(np.arange(4), 0)), expected)
        assert expected > 0


def test_tagging_module_trains_and_validates_on_padded_batches():
    model = transformers.AutoModelForTokenClassification.from_config(
        make_config("bert", id2label=dict(enumerate(TAGS)))
    )
    rows = [
        {"input_ids": [0, 7, 8, 9, 2], "labels": [-100, 1, 2, 0, -100]},
        {"input_ids": [0, 10, 2], "labels": [-100, 3, -100]},
    ]
    batch = transformers.DataCollatorForTokenClassification(make_tokenizer())(rows)
    loader = torch.utils.data.DataLoader([batch], batch_size=None)
    module = TaggingModule(model, TaggingStep(lr=3e-2))
    trainer = lightning.Trainer(
        max_epochs=20, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    expected_loss = model(**batch).loss.item()
    assert trainer.validate(module, loader, verbose=False)[0]["val_loss"] == pytest.approx(
        expected_loss, rel=1e-5
    )
    trainer.fit(module, loader)
    assert trainer.validate(module, loader, verbose=False)[0]["val_micro_f1"] == 1


def test_a_new_scorers_bias_is_the_rate_of_positive_spans():
    torch.manual_seed(0)
    records = make_entity_records(20, QUERIES)
    data_module = ReaderDataModule(make_tokenizer(), [records], records, empty_ratio=100)
    model = make_reader()
    model.span_scorer = SpanScorer(32, data_module.train.compute_positive_rate(60))
    logits, mask = compute_span_logits(model, *data_module.validation.store.make_batch(np.arange(20)), 60)
    gold_count = sum(len(record.spans) for record in records)
    assert model.span_scorer.bias.sigmoid().item() == pytest.approx(
        (gold_count + 1) / (mask.sum().item() + 2)
    )
    assert logits[mask].sigmoid().mean() < 0.2  # a zero bias would give about 0.5
    # Without the random query projection, the expected number of mentions is the gold number.
    for weight in model.span_scorer.query.parameters():
        torch.nn.init.zeros_(weight)
    logits, mask = compute_span_logits(model, *data_module.validation.store.make_batch(np.arange(20)), 60)
    assert logits[mask].sigmoid().sum().item() == pytest.approx(gold_count, abs=1)


def test_training_prompts_are_shuffled_and_subsampled_reproducibly():
    dataset = ReaderDataModule(make_tokenizer("wordpiece"), [make_entity_records(1, QUERIES)]).train

    def get_prompts():
        batches = [dataset.collate(np.arange(1), epoch).details.batch for epoch in range(60)]
        return [tuple(batch.query_ranges.flatten().tolist()) for batch in batches]

    assert get_prompts() == get_prompts()
    assert set(get_prompts()) == {(1, 3, 4, 5), (3, 5, 1, 2), (1, 3, 0, 0), (0, 0, 1, 2)}


def test_select_threshold_maximises_f1():
    gold = [[Span(0, 1, "x"), Span(2, 3, "x")]]
    predicted = [[Span(0, 1, "x", 0.9), Span(2, 3, "x", 0.07), Span(4, 5, "x", 0.03)]]
    assert select_threshold(gold, predicted) == 0.05
    assert select_threshold(gold, [predicted[0][:1]]) == 0.3


def test_only_a_complete_validation_selects_the_threshold(monkeypatch):
    """Lightning's sanity check has only two batches of 256 windows, and `test` must tune nothing."""
    monkeypatch.setattr("lit_adapt.methods.spans.module.select_threshold", lambda *_: 0.9)
    monkeypatch.setattr(ReaderDataModule, "test_dataloader", ReaderDataModule.val_dataloader)
    records = make_entity_records(520, QUERIES)
    data_module = ReaderDataModule(make_tokenizer("wordpiece"), [records[:2]], records)
    model = make_reader()
    model.span_scorer = SpanScorer(32, 1e-4)
    module = ReaderModule(model)
    trainer = lightning.Trainer(
        max_epochs=1,
        check_val_every_n_epoch=2,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, data_module)
    assert "test_micro_f1" in trainer.test(module, data_module, verbose=False)[0]
    assert module.get_decoder().threshold == 0.3
    trainer.validate(module, data_module, verbose=False)
    assert module.get_decoder().threshold == 0.9


def test_a_stored_match_head_reader_predicts_as_its_unfactored_form(tmp_path):
    model = make_reader().eval()
    model.span_match = head = MatchHead(32)
    tokenizer = make_tokenizer("wordpiece")
    texts = [row["text"] for row in make_entity_rows(10, 0)]
    expected = set()
    for text, (label, query) in itertools.product(texts, QUERIES.items()):
        encoded = tokenizer(query, text, return_tensors="pt")
        output = model(**encoded, output_hidden_states=True)
        word_indices = [index for index, sequence_id in enumerate(encoded.sequence_ids()) if sequence_id == 1]
        for first_index, last_index in itertools.combinations_with_replacement(word_indices, 2):
            pair = output.hidden_states[-1][0, [first_index, last_index]].flatten()
            hidden = F.linear(pair, torch.cat([head.start.weight, head.end.weight], dim=1), head.start.bias)
            if (
                min(
                    output.start_logits[0, first_index],
                    output.end_logits[0, last_index],
                    head.output(F.gelu(hidden)),
                )
                > 0
            ):
                expected.add(
                    (
                        text,
                        encoded.token_to_chars(first_index).start,
                        encoded.token_to_chars(last_index).end,
                        label,
                    )
                )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    model.config.save_pretrained(tmp_path / "tokenizer")
    save_reader(model, tmp_path / "tokenizer", 32, tmp_path / "model")
    decoding = {"max_span_words": 60, "nested": True, "may_abstain": False}
    write_metadata(tmp_path / "model", "reader", ["text"], "ner", queries=QUERIES, decoding=decoding)

    predicted = lit_adapt.load(tmp_path / "model").predict(texts)
    assert expected
    assert expected == {
        (text, entity["start"], entity["end"], entity["label"])
        for text, entities in zip(texts, predicted, strict=True)
        for entity in entities
    }


def test_sources_alternate_resume_by_seeking_and_resample_their_empty_windows():
    assert (schedule_sources(np.array([4.0, 1]), 20).reshape(4, 5).sum(axis=1) == 1).all()
    empty_records = [SpanRecord("old", f"the {index}", row_index=30 + index) for index in range(120)]
    sources = [
        make_entity_records(30, {"food": "old"}) + empty_records,
        make_entity_records(4, {"sport": "new"}),
    ]
    data_module = ReaderDataModule(
        make_tokenizer(), sources, source_weights=[4, 1], empty_ratio=1, batch_size=100
    )
    batches = [indices.tolist() for _, indices in data_module.iterate_batch_indices(range(10))]
    assert [indices.tolist() for _, indices in data_module.iterate_batch_indices(range(6, 10))] == batches[6:]
    assert [{index // 150 for index in indices} for indices in batches[:5]] == [{0}, {0}, {1}, {0}, {0}]
    positive_indices = {index for index, record in enumerate(sources[0]) if record.spans}
    assert all(
        positive_indices < set(indices) and len(indices) == 2 * len(positive_indices)
        for indices in batches[:2]
    )
    assert set(batches[0]) != set(batches[1])


def test_reweighting_favours_the_questions_and_answer_lengths_of_the_target():
    def make_record(question, answer_words):
        return SpanRecord(question, "a b c d e f", (Span(0, 2 * answer_words - 1),), "answer")

    target = [make_record(f"which drug treats {index}", 1) for index in range(9)]
    source = [
        make_record("which drug treats it", 1),
        make_record("which drug treats it", 5),
        *(make_record(f"who won in {index}", 5) for index in range(9)),
    ]
    (weights,) = compute_similarity_weights([source], target)
    assert weights[0] == 1 > weights[1] > weights[2:].max() >= weights.min() == 0
    assert compute_similarity_weights([target[:1]], target)[0].tolist() == [1]
