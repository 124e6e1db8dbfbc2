"""Spans at any character, spacing around punctuation, and Unicode normalization."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import lit_adapt
from lit_adapt.formats.spans.records import Span, SpanRecord
from lit_adapt.methods.spans.passages import tokenize_passages
from lit_adapt.methods.spans.segmentation import SEPARATOR, Segmentation, learn_segmentation
from tests.support.factories import make_model, write_jsonl

WORDS = [
    "Acme",
    "Inc.,",
    "(Oslos)",
    "5mg",
    "在中国",
    "서울에서",
    "café",
    "don't",
    "ไปเชียงใหม่",
    "भारतीय",
    "🎉",
]


def train_tokenizer(scheme):
    """Return a tokenizer whose tokens cross every boundary inside `WORDS` that its scheme allows."""
    options = {"special_tokens": ["<s>", "<pad>", "</s>", "<unk>"], "show_progress": False, "vocab_size": 400}
    if scheme == "wordpiece":
        backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer(lowercase=False)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    elif scheme == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Split("'", "merged_with_next")]
        )
        trainer = trainers.BpeTrainer(**options)
    backend.train_from_iterator([" ".join(WORDS)] * 3, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", model_input_names=["input_ids"]
    )


TOKENIZERS = {scheme: train_tokenizer(scheme) for scheme in ("wordpiece", "bytes", "metaspace")}


def snap_span(passage, span):
    return passage.make_span(*passage.find_words(span), span.label, 1)


@pytest.mark.parametrize("scheme", TOKENIZERS)
def test_a_training_span_can_start_and_end_at_any_character(scheme):
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(word + rng.choice([" ", "", "\n "]) for word in rng.choices(WORDS, k=4))
        non_whitespace_indices = [index for index, character in enumerate(text) if not character.isspace()]
        first_index, last_index = sorted(rng.choices(non_whitespace_indices, k=2))
        span = Span(first_index, last_index + 1)
        segmentation = learn_segmentation([SpanRecord("", text, (span,))])
        (passage,) = tokenize_passages(TOKENIZERS[scheme], [text], 99, segmentation)
        assert snap_span(passage, span) == span, text


@pytest.mark.parametrize("scheme", TOKENIZERS)
def test_nfd_text_gives_the_same_tokens_and_its_own_offsets(scheme):
    rng = random.Random(0)
    for segmentation in (None, Segmentation(), Segmentation(uses_subwords=True)):
        for _ in range(30):
            text = " ".join(rng.choices(WORDS, k=5))
            decomposed = unicodedata.normalize("NFD", text)
            expected, actual = tokenize_passages(TOKENIZERS[scheme], [text, decomposed], 99, segmentation)
            assert actual.token_ids.tolist() == expected.token_ids.tolist()
            for offsets, references in ((actual.starts, expected.starts), (actual.ends, expected.ends)):
                assert offsets.tolist() == [
                    len(unicodedata.normalize("NFD", text[:offset])) for offset in references
                ]


@pytest.mark.parametrize(
    ("tokenized", "running_text"),
    [
        ("Acme Inc. , a firm ( of Oslo ) .", "Acme Inc., a firm (of Oslo)."),
        ("Ada 's \" big day \" did n't cost $ 5 !", "Ada's \"big day\" didn't cost $5!"),
        ("a Franco - German and / or l' Italie", "a Franco-German and/or l'Italie"),
        ("李 明 买 iPhone 了 。", "李明买iPhone了。"),
    ],
)
def test_tokenized_and_running_text_are_the_same_input(tokenized, running_text):
    segmented_text = Segmentation().split_text(running_text)
    assert Segmentation().split_text(tokenized) == segmented_text
    assert segmented_text.replace(SEPARATOR, "") == running_text


def test_an_affix_generalises_and_a_misplaced_offset_does_not():
    records = [SpanRecord("", f"the {name}ish man of the year", (Span(4, 8),)) for name in ("Oslo", "Lima")]
    records += [SpanRecord("", "the " * 30, (Span(0, 2),))]
    assert learn_segmentation(records).split_text("the Turinish") == f"the Turin{SEPARATOR}ish"


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["base", "mrc"])
def test_an_export_predicts_spans_inside_tokens_in_nfc_and_nfd(base_overrides, arm):
    make_model("modernbert", initializer_range=0.1, num_hidden_layers=2).save_pretrained("model")
    TOKENIZERS["metaspace"].save_pretrained("model")
    entities = {"café Acme Inc., 5mg": "Acme Inc.", "café (Oslos) 5mg": "Oslo", "서울에서 在中国": "中国"}
    rows = [
        {"text": text, "entities": [[text.index(name), text.index(name) + len(name), "Acme"]]}
        for text, name in entities.items()
    ]
    write_jsonl(Path("train.jsonl"), rows)
    write_jsonl(Path("test.jsonl"), rows)
    step = "finetune" if arm == "base" else arm
    overrides = [
        "task={type: ner, dev: null, dev_fraction: 0}",
        f"arms=[{arm}]",
        f"steps.{step}={{max_steps: 40, lr: 1e-2}}",
    ]
    arm_results = lit_adapt.train(None, base_overrides + overrides)["arms"][arm]
    assert arm_results["mean"] == 1
    texts = [unicodedata.normalize("NFD", text) for text in entities]
    predicted = lit_adapt.load(arm_results["model"]).predict(texts)
    assert [
        text[entity["start"] : entity["end"]] for text, (entity,) in zip(texts, predicted, strict=True)
    ] == list(entities.values())

    model_card = Path(arm_results["model"], "README.md").read_text()
    assert "fragments of words" in model_card
    assert ("may then differ" in model_card) == (arm == "base")  # transformers cannot load the span scorer
    assert "Oslo" in Path(arm_results["model"], "lit_adapt.json").read_text()
    for shared_file in ("report.html", "results.json", f"models/{arm}/README.md"):
        assert "Oslo" not in Path("run", shared_file).read_text()

    # A model from before segmentations were stored gets the tokenizer's own tokens, as in its training.
    path = Path(arm_results["model"], "lit_adapt.json")
    path.write_text(
        json.dumps(
            {key: value for key, value in json.loads(path.read_text()).items() if key != "segmentation"}
        )
    )
    predictor = lit_adapt.load(arm_results["model"])
    (passage,) = tokenize_passages(predictor.tokenizer, ["Acme Inc., 在中国"], 99, predictor.segmentation)
    assert (
        passage.token_ids.tolist()
        == predictor.tokenizer("Acme Inc., 在中国", add_special_tokens=False)["input_ids"]
    )
