"""Truncation strategies for texts that exceed `max_length`."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lit_adapt
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.encoding import encode_examples
from tests.support.factories import FUNCTION_WORDS, TOPIC_WORDS, make_tokenizer, save_model, write_jsonl

TOKENIZER = make_tokenizer("wordpiece", token_types=True)


def make_text(word_count, seed=0):
    return " ".join(random.Random(seed).choices(FUNCTION_WORDS, k=word_count))


def collect_windows(encoded, max_length):
    windows = []

    def record_windows(batch):
        windows.extend(row.tolist() for row in batch.split_sequences())
        return torch.zeros(len(batch.lengths))

    pack_sequences(encoded.input_ids).average_over_windows(record_windows, max_length)
    return windows


def test_head_tail_allocates_a_quarter_of_the_tokens_to_the_head():
    token_ids = TOKENIZER(make_text(100))["input_ids"]
    encoded = encode_examples(TOKENIZER, [[make_text(100)], [make_text(20)]], 22, "head_tail")
    assert encoded.input_ids == [token_ids[:6] + token_ids[-16:], TOKENIZER(make_text(20))["input_ids"]]
    assert encoded.num_truncated == 1


@given(st.integers(0, 200), st.integers(8, 40), st.integers(1, 30))
def test_windows_cover_every_token_unless_counted_as_truncated(word_count, max_length, max_windows):
    token_ids = TOKENIZER(make_text(word_count))["input_ids"][1:-1]
    encoded = encode_examples(TOKENIZER, [[make_text(word_count)]], max_length, "windows", max_windows)
    windows = collect_windows(encoded, max_length)
    assert all(len(window) <= max_length and (window[0], window[-1]) == (0, 2) for window in windows)
    assert len(windows) == min(max(1, -(-word_count // (max_length - 2))), max_windows)
    assert encoded.num_truncated == (word_count > max_windows * (max_length - 2))
    contents = [window[1:-1] for window in windows]
    assert contents[0] == token_ids[: len(contents[0])]
    assert max_windows == 1 or contents[-1] == token_ids[len(token_ids) - len(contents[-1]) :]
    assert encoded.num_truncated or word_count <= sum(map(len, contents)) < word_count + len(contents)


def test_the_shorter_text_of_a_pair_is_in_every_window():
    words = make_text(40).split()
    encoded = encode_examples(TOKENIZER, [[" ".join(words), "moon star"]], 25, "windows")
    expected = TOKENIZER([" ".join(words[:20]), " ".join(words[20:])], ["moon star"] * 2)
    assert collect_windows(encoded, 25) == expected["input_ids"]
    assert encoded.token_type_ids == [np.ravel(expected["token_type_ids"]).tolist()]


@pytest.mark.slow
def test_windows_and_head_tail_learn_from_tokens_that_truncate_removes(base_overrides):
    save_model("model", "modernbert", classifier_pooling="mean")
    rng = random.Random(0)
    for name, row_count in (("train", 90), ("dev", 15), ("test", 30)):
        labels = rng.choices(sorted(TOPIC_WORDS), k=row_count)
        rows = [
            {
                "text": " ".join([make_text(23, rng.random()), *rng.choices(TOPIC_WORDS[label], k=5)]),
                "label": label,
            }
            for label in labels
        ]
        write_jsonl(Path(f"{name}.jsonl"), rows)
    overrides = ["steps.finetune={max_steps: 50, lr: 5e-3, max_length: 16}", "arms=[base,ends,windows]"]
    overrides += [
        "steps.ends={like: finetune, long_texts: head_tail}",
        "steps.windows={like: finetune, long_texts: windows}",
    ]
    arms = lit_adapt.train(None, base_overrides + overrides)["arms"]
    assert min(arms["windows"]["mean"], arms["ends"]["mean"]) > 0.9 > 0.6 > arms["base"]["mean"]

    model_directory = arms["windows"]["model"]
    words = rows[0]["text"].split()
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)(
        [" ".join(words[:14]), " ".join(words[14:])], return_tensors="pt"
    )
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)(**inputs).logits
    expected = logits.mean(dim=0).softmax(dim=0).tolist()
    assert lit_adapt.load(model_directory).predict_proba([" ".join(words)])[0] == pytest.approx(
        expected, abs=1e-5
    )
