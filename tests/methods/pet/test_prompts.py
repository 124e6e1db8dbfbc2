"""Patterns, label words and PET's arithmetic, against plain transformers and hand-computed values."""

import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_adapt import Prompt, UserError
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.methods.pet import verbalizer_search as search
from lit_adapt.methods.pet.ensemble import Member, average_scores, sample_pseudo_labels
from lit_adapt.methods.pet.patterns import make_verbalizer, parse_pattern, write_verbalizer
from lit_adapt.methods.pet.prompt import tokenize_word
from lit_adapt.nn.hardware import choose_hardware
from lit_adapt.nn.pretrained import load_masked_lm, load_tokenizer
from tests.support.factories import DEVICES, ENCODER_FAMILIES, make_model, make_texts, make_tokenizer

VERBALIZER = {"food": ["bread", "soup"], "sport": ["goal"], "space": ["moon"]}
TOKENIZERS = {scheme: make_tokenizer(scheme, scheme == "wordpiece") for scheme in ("bpe", "wordpiece")}


def predict_scores(prompt, model, rows, device="cpu"):
    hardware = choose_hardware(TrainerConfig(accelerator=device, precision="32", micro_batch_tokens=64))
    return prompt.predict_scores(model.eval().to(device), prompt.encode(rows), hardware)


def compute_reference_logits(model, tokenizer, formatted_text):
    """Return transformers' logits at each mask of `formatted_text`, where `{sep}` separates two segments."""
    inputs = tokenizer(*formatted_text.split("{sep}"), return_tensors="pt")
    with torch.no_grad():
        return model.cpu().eval()(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pattern", ["{mask} the {a} {b}", "{a} of{sep}{b} near{mask} a"])
@pytest.mark.parametrize("family", [*ENCODER_FAMILIES, "electra"])
def test_label_scores_are_plain_transformers_logits(family, pattern, device):
    tokenizer = TOKENIZERS["wordpiece" if family in ("bert", "electra") else "bpe"]
    model = make_model(family)
    rows = list(zip(make_texts(5, 1), make_texts(5, 2), strict=True))
    actual = predict_scores(Prompt(tokenizer, pattern, VERBALIZER, columns=["a", "b"]), model, rows, device)
    token_ids = [
        tokenizer(f" {' '.join(words)}", add_special_tokens=False)["input_ids"]
        for words in VERBALIZER.values()
    ]
    for (first_text, second_text), row in zip(rows, actual, strict=True):
        (logits,) = compute_reference_logits(
            model, tokenizer, pattern.format(a=first_text, b=second_text, mask="<mask>", sep="{sep}")
        )
        np.testing.assert_allclose(row, [logits[word_ids].mean() for word_ids in token_ids], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base"]
)
def test_published_models_score_as_in_plain_transformers(name):
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"requires {name} in the Hugging Face cache; fetch it with `hf download`")
    tokenizer = load_tokenizer(name)
    model = load_masked_lm(name)
    texts = ["Stocks fell 3% (again).", "Señor Nadal won: 6-1, 6-0"]
    words = {"a": "Sports", "b": "Business"}
    token_ids = tokenizer(" Sports Business", add_special_tokens=False)["input_ids"]
    for pattern in ("{mask} News: {text}", "{text} It is about {mask}.", "{text}{sep}[ Category: {mask} ]"):
        formatted_texts = [
            pattern.format(text=text, mask=tokenizer.mask_token, sep="{sep}") for text in texts
        ]
        expected = [
            compute_reference_logits(model, tokenizer, text)[0, token_ids] for text in formatted_texts
        ]
        np.testing.assert_allclose(
            predict_scores(Prompt(tokenizer, pattern, words), model, [[text] for text in texts]),
            expected,
            atol=1e-3,
        )


def test_multi_token_words_get_one_mask_per_token():
    tokenizer = TOKENIZERS["bpe"]
    model = make_model("roberta")
    words = {"one": "moon", "two": "moon star", "other": "moon goal"}
    (actual,) = predict_scores(
        Prompt(tokenizer, "{text}{mask} the", words, offsets=[1, 2, 3]), model, [["old oven"]]
    )
    expected = []
    for word in words.values():
        token_ids = tokenizer(f" {word}", add_special_tokens=False)["input_ids"]
        logits = compute_reference_logits(model, tokenizer, f"old oven{'<mask>' * len(token_ids)} the")
        expected.append(logits.log_softmax(dim=-1)[range(len(token_ids)), token_ids].mean())
    np.testing.assert_allclose(actual, np.subtract(expected, [1, 2, 3]), atol=1e-5)


def test_a_separate_space_token_is_not_part_of_a_word():
    tokenizer = TOKENIZERS["bpe"]
    assert tokenizer.convert_ids_to_tokens(tokenize_word(tokenizer, "moon")) == ["Ġmoon"]
    assert len(tokenize_word(tokenizer, "体育")) == len("体育".encode())


@pytest.mark.parametrize(
    ("words", "message"),
    [({"a": "体", "b": "goal"}, "cannot encode"), ({"a": "goal", "b": ["moon", "goal"]}, "both")],
)
def test_unknown_and_duplicate_words_are_rejected(words, message):
    with pytest.raises(UserError, match=message):
        Prompt(TOKENIZERS["wordpiece"], "{mask} {text}", words)


@given(st.integers(0, 60), st.integers(0, 60), st.integers(12, 40), st.sampled_from(list(TOKENIZERS)))
def test_only_texts_are_truncated_longest_first(first_length, second_length, max_length, scheme):
    tokenizer = TOKENIZERS[scheme]
    prompt = Prompt(
        tokenizer, "the {a}{sep}old {b} near {mask} every", VERBALIZER, columns="ab", max_length=max_length
    )
    store = prompt.encode([("star " * first_length, "goal " * second_length)])
    tokens = [token.strip("Ġ") for token in tokenizer.convert_ids_to_tokens(store[0])]
    if first_length and second_length:
        assert len(tokens) == min(max_length, first_length + second_length + 8)
        assert store.num_truncated == (first_length + second_length + 8 > max_length)
    literal_tokens = [token for token in tokens if token not in ("star", "goal", "")]
    assert literal_tokens == ["<s>", "the", "</s>", "old", "near", "<mask>", "every", "</s>"]
    assert tokens[store.clozes[0].mask_index] == "<mask>"
    assert tokens.count("star") >= min(first_length, (max_length - 9) // 2)
    assert tokens.count("goal") >= min(second_length, (max_length - 9) // 2)


def test_masks_and_pattern_count_towards_max_length():
    prompt = Prompt(TOKENIZERS["bpe"], "{text}{mask}", {"a": "moon", "b": "a big old star"}, max_length=20)
    assert prompt.pack_batch(prompt.encode([["goal " * 99]]), [0])[0].lengths == [17, 20]
    with pytest.raises(UserError, match="no text fits"):
        Prompt(TOKENIZERS["bpe"], "{text}{mask}" + " the" * 9, VERBALIZER, max_length=10).encode([["goal"]])


def test_special_tokens_and_fields_in_a_text_are_literal():
    tokenizer = TOKENIZERS["bpe"]
    (cloze,) = Prompt(tokenizer, "{text} the {mask}", VERBALIZER).encode([["<mask> {mask} </s>"]]).clozes
    assert (
        np.flatnonzero(cloze.token_ids == tokenizer.mask_token_id).tolist()
        == [cloze.mask_index]
        == [len(cloze.token_ids) - 2]
    )
    assert (cloze.token_ids == tokenizer.sep_token_id).sum() == 1


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{text} is <mask>", "has 0 {mask}"),
        ("{mask} {text} {mask}", "has 2 {mask}"),
        ("{mask} {title}", "unknown field {title}"),
        ("{mask} {text.__class__}", "unknown field"),
        ("{mask} {text:>99}", "unknown field"),
        ("It is {mask}", "no text column"),
        ("{mask} {text", "brace"),
        ("{mask}{sep}{text}{sep}", "several"),
    ],
)
def test_invalid_patterns_are_rejected(pattern, message):
    with pytest.raises(UserError, match=message):
        parse_pattern(pattern, ["text"])


def test_verbalizers_come_from_names_maps_and_files(tmp_path):
    labels = ["NOT_SPAM", "Sci/Tech", "no", "体育"]
    default_verbalizer = make_verbalizer(None, labels)
    assert list(default_verbalizer.values()) == [["Not spam"], ["Sci", "Tech"], ["no"], ["体育"]]
    write_verbalizer(tmp_path / "words.yaml", default_verbalizer)
    assert make_verbalizer(str(tmp_path / "words.yaml"), labels) == default_verbalizer
    for words, message in (
        ({"a": "x"}, "no word for b"),
        ({"c": "x"}, "unknown label"),
        ({"a": []}, "a word"),
        (["a"], "maps"),
    ):
        with pytest.raises(UserError, match=message):
            make_verbalizer(words, ["a", "b"])


def test_member_scores_are_averaged_by_accuracy():
    members = [Member({}, 0.75, np.array([[8.0, 0]])), Member({}, 0.25, np.array([[0, 4.0]]))]
    assert average_scores(members, "accuracy").tolist() == [[6, 1]]
    assert average_scores(members, "uniform").tolist() == [[4, 2]]
    assert average_scores([member._replace(accuracy=0) for member in members], "accuracy").tolist() == [
        [4, 2]
    ]


@given(st.integers(1, 60), st.lists(st.integers(0, 150), min_size=3, max_size=3), st.booleans())
def test_pseudo_labels_fill_any_quota_even_of_a_label_never_predicted(row_count, quotas, top_confidence_only):
    rng = np.random.default_rng(row_count)
    scores = rng.normal(size=(row_count, 3)) - [0, 0, 1000]
    rows, labels = sample_pseudo_labels(scores, quotas, rng, top_confidence_only=top_confidence_only)
    assert np.bincount(labels, minlength=3).tolist() == quotas
    for label in set() if top_confidence_only else set(scores.argmax(axis=1)):
        predicted = set(np.flatnonzero(scores.argmax(axis=1) == label))
        assert set(rows[labels == label]) <= predicted
        assert len(set(rows[labels == label])) == min(quotas[label], len(predicted))


def test_pseudo_labels_are_drawn_in_proportion_to_confidence():
    scores = np.log([[0.9, 0.1], [0.6, 0.4], [0.1, 0.9]])
    rng = np.random.default_rng(0)
    is_first_row = [sample_pseudo_labels(scores, [1, 0], rng)[0][0] == 0 for _ in range(2000)]
    assert np.mean(is_first_row) == pytest.approx(0.9 / 1.5, abs=0.03)


def test_avs_scores_a_substituted_word_as_a_softmax_over_the_verbalizer():
    torch.manual_seed(0)
    logits = torch.randn(7, 9)
    targets = torch.tensor([0, 0, 1, 1, 1, 2, 2])
    words = [4, 1, 7]
    actual = search.compute_substitution_scores(
        logits, search._compute_contrast_weights(targets, 3), torch.tensor(words)
    )
    for label, word in np.ndindex(3, 9):
        probabilities = logits[:, [*words[:label], word, *words[label + 1 :]]].softmax(dim=1)[:, label]
        torch.testing.assert_close(
            actual[label, word],
            probabilities[targets == label].mean() - probabilities[targets != label].mean(),
        )


def test_petal_is_the_papers_score_over_the_number_of_other_examples():
    torch.manual_seed(0)
    probabilities = torch.randn(2, 5, 6).softmax(dim=-1)
    targets = torch.tensor([0, 0, 1, 1, 1])
    log_odds = probabilities.logit().sum(dim=0)
    expected = 3 / 2 * log_odds[:2].sum(dim=0) - log_odds[2:].sum(dim=0)
    torch.testing.assert_close(search.compute_petal_scores(probabilities.log(), targets, 2)[0] * 3, expected)


@pytest.mark.parametrize("method", [search.compute_avs_scores, search.compute_petal_scores])
def test_searches_find_label_correlated_words_and_assign_each_once(method):
    torch.manual_seed(0)
    targets = torch.arange(30) % 3
    logits = torch.randn(2, 30, 50)
    for word in range(6):
        logits[:, targets == word % 3, word] += 5
    assignments = search.assign_words(method(logits.log_softmax(dim=-1), targets, 3), 20)
    assert [set(word_ids[:2]) for word_ids in assignments] == [{0, 3}, {1, 4}, {2, 5}]
    assert len({word for word_ids in assignments for word in word_ids}) == 48


def test_candidates_are_whole_words_by_frequency():
    actual = search.find_candidate_words(TOKENIZERS["bpe"], [" moon a goal , goal 12 moonstar"])
    assert list(actual.values()) == ["moon", "goal"]
