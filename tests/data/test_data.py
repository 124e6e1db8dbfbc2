"""Token stores, masks and loaders."""

import pickle
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import DomainDataModule, MLMStep, UserError, tokenize_corpus, tokenize_examples
from lit_adapt.data import tokenizing
from lit_adapt.data.masking import Masker
from lit_adapt.data.token_store import TokenStore, TokenWriter
from tests.support.factories import make_texts, make_tokenizer

TOKENIZER = make_tokenizer("wordpiece", token_types=True)


def list_sequences(store):
    return [store[index].tolist() for index in range(len(store))]


def encode_text(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def list_masked_examples(loader):
    """Return the original and the corrupted token ids of each example in `loader`."""
    pairs = []
    for micro_batch in (micro_batch for update in loader for micro_batch in update):
        corrupted = micro_batch.tokens.input_ids
        original = corrupted.index_put((micro_batch.target_indices,), micro_batch.targets)
        sequences = (row.split(micro_batch.tokens.lengths) for row in (original, corrupted))
        pairs += [
            tuple(tuple(token_ids.tolist()) for token_ids in pair) for pair in zip(*sequences, strict=True)
        ]
    return pairs


@pytest.fixture
def corpus(tmp_path):
    return tokenize_corpus(make_texts(400, 5), TOKENIZER, tmp_path / "corpus", max_length=64)


@pytest.mark.parametrize("packing", ["lines", "blocks"])
def test_long_document_is_chunked_and_a_sentence_is_one_example(tmp_path, packing):
    store = tokenize_corpus(["salt " * 1000], TOKENIZER, tmp_path / "a", max_length=512, packing=packing)
    salt_ids = encode_text("salt")
    assert list_sequences(store) == [[0, *salt_ids * 510, 2], [0, *salt_ids * 490, 2]]
    assert len(DomainDataModule(store, TOKENIZER).train) == 2
    store = tokenize_corpus(["the salt"], TOKENIZER, tmp_path / "b", max_length=512, packing=packing)
    assert list_sequences(store) == [TOKENIZER("the salt")["input_ids"]]
    assert len(DomainDataModule(store, TOKENIZER).train) == 1


@given(st.integers(0, 99), st.integers(8, 40), st.sampled_from(["lines", "blocks"]), st.integers(1, 500))
def test_no_token_is_lost_for_any_chunk_size(seed, max_length, packing, chunk_size):
    texts = make_texts(20, seed)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "_CHARACTER_CHUNK_SIZE", chunk_size)
        rows = list_sequences(
            tokenize_corpus(texts, TOKENIZER, directory, max_length=max_length, packing=packing)
        )
    assert [token for row in rows for token in row if token > 2] == encode_text(" ".join(texts))
    assert all(row[0] == 0 and row[-1] == 2 and 2 < len(row) <= max_length for row in rows)
    if packing == "blocks":
        assert all(len(row) == max_length for row in rows[:-1])


def test_blocks_separate_texts(tmp_path):
    store = tokenize_corpus(["salt", "star"], TOKENIZER, tmp_path, max_length=16, packing="blocks")
    assert list_sequences(store) == [[0, *encode_text("salt"), 2, *encode_text("star"), 2]]


def test_pairs_keep_their_token_types_and_only_truncated_texts_are_counted(tmp_path):
    pairs = [("salt " * 2, "star"), ("salt " * 4, "star " * 3), ("salt " * 20, "star " * 2)]
    store, truncated_count = tokenize_examples(pairs, TOKENIZER, tmp_path, max_length=10)
    expected = TOKENIZER(*map(list, zip(*pairs, strict=True)), truncation=True, max_length=10)
    assert list_sequences(store) == expected["input_ids"]
    assert [row.tolist() for row in store.get_token_types(np.arange(3))] == expected["token_type_ids"]
    assert store.lengths.tolist() == [6, 10, 10]
    assert truncated_count == 1


def test_store_holds_large_ids_and_reaches_workers_by_path(tmp_path):
    with TokenWriter(tmp_path, vocab_size=250_002) as writer:
        writer.write([[250_001] * 5000, [7]])
    pickled = pickle.dumps(TokenStore(tmp_path))
    assert len(pickled) < 1000
    assert list_sequences(pickle.loads(pickled)) == [[250_001] * 5000, [7]]


@pytest.mark.parametrize("scheme", ["wordpiece", "bpe", "unigram"])
def test_masks_are_15_percent_split_80_10_10_and_skip_special_tokens(scheme):
    tokenizer = make_tokenizer(scheme)
    token_ids = np.array(tokenizer(make_texts(20_000, 0), padding=True)["input_ids"]).ravel()
    corrupted, is_selected = Masker(tokenizer)(token_ids, np.random.default_rng(0))
    is_special = np.isin(token_ids, tokenizer.all_special_ids)
    assert not is_selected[is_special].any()
    assert (corrupted[~is_selected] == token_ids[~is_selected]).all()
    assert is_selected[~is_special].mean() == pytest.approx(0.15, abs=0.004)
    corrupted = corrupted[is_selected]
    token_ids = token_ids[is_selected]
    is_masked = corrupted == tokenizer.mask_token_id
    is_unchanged = corrupted == token_ids
    assert [is_masked.mean(), is_unchanged.mean(), (~is_masked & ~is_unchanged).mean()] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.01
    )
    assert not np.isin(corrupted[~is_masked], tokenizer.all_special_ids).any()


def test_training_masks_vary_by_epoch_and_example_but_repeat_with_the_seed(tmp_path):
    store = tokenize_corpus(["salt " * 60] * 20, TOKENIZER, tmp_path, max_length=64)

    def collect_corrupted_sequences(epoch, seed=0, batch_size=4):
        data_module = DomainDataModule(store, TOKENIZER, MLMStep(batch_size=batch_size), seed=seed)
        strategy = SimpleNamespace(root_device=torch.device("cpu"))
        data_module.trainer = SimpleNamespace(
            current_epoch=epoch, global_rank=0, world_size=1, strategy=strategy
        )
        return {corrupted for _, corrupted in list_masked_examples(data_module.train_dataloader())}

    assert len(collect_corrupted_sequences(0)) == 20
    assert collect_corrupted_sequences(0) == collect_corrupted_sequences(0, batch_size=7)
    assert not collect_corrupted_sequences(0) & collect_corrupted_sequences(1)
    assert not collect_corrupted_sequences(0) & collect_corrupted_sequences(0, seed=1)


def test_validation_masks_ignore_seed_rate_batching_and_workers(corpus):
    def list_held_out_examples(settings=None, **options):
        return sorted(
            list_masked_examples(DomainDataModule(corpus, TOKENIZER, settings, **options).val_dataloader())
        )

    expected = list_held_out_examples()
    assert any(original != corrupted for original, corrupted in expected)
    assert (
        list_held_out_examples(MLMStep(batch_size=3, mask_rate=0.4), seed=9, micro_batch_tokens=20)
        == expected
    )
    assert list_held_out_examples(num_workers=2, micro_batch_tokens=50) == expected


def test_an_epoch_has_every_example_except_the_held_out_ones_and_their_duplicates(tmp_path):
    texts = sorted(set(make_texts(200, 6)))
    store = tokenize_corpus(texts * 2, TOKENIZER, tmp_path, max_length=64)
    data_module = DomainDataModule(store, TOKENIZER, micro_batch_tokens=100)
    train = [original for original, _ in list_masked_examples(data_module.train_dataloader())]
    held_out = [original for original, _ in list_masked_examples(data_module.val_dataloader())]
    assert len(held_out) == len(texts) // 20
    assert not set(train) & set(held_out)
    assert sorted(train + held_out * 2) == sorted(map(tuple, list_sequences(store)))


def test_held_out_text_is_capped_by_tokens(corpus):
    data_module = DomainDataModule(corpus, TOKENIZER, MLMStep(held_out_tokens=100), held_out=corpus)
    assert 80 < corpus.lengths[data_module.validation.indices].sum() <= 100
    assert len(data_module.train) == len(corpus)


def test_tokenize_examples_accepts_strings_and_rejects_mixed_text_counts(tmp_path):
    texts = make_texts(5, 1)
    store, _ = tokenize_examples(texts, TOKENIZER, tmp_path / "strings", max_length=64)
    assert list_sequences(store) == TOKENIZER(texts)["input_ids"]
    with pytest.raises(UserError, match="not one string"):
        tokenize_examples(texts[0], TOKENIZER, tmp_path / "string", max_length=64)
    with pytest.raises(UserError, match=r"got \[1, 2\]"):
        tokenize_examples([texts[0], texts[1:3]], TOKENIZER, tmp_path / "mixed", max_length=64)
