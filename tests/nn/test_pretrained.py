"""Model loading: missing weights are an error unless a new head is requested."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import MarianConfig, MarianTokenizer

from lit_adapt import UserError
from lit_adapt.nn.heads import load_classifier, load_for_labels
from lit_adapt.nn.pretrained import load_masked_lm, load_tokenizer
from lit_adapt.pipeline.models import _METADATA_PATTERNS
from tests.support.factories import ENCODER_FAMILIES, TOPIC_WORDS, make_model, make_texts, write_jsonl


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_a_missing_masked_lm_head_needs_opting_in(tmp_path, family):
    make_model(family).base_model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"no trained masked-LM head.*new_head=true"):
        load_masked_lm(tmp_path)
    assert load_masked_lm(tmp_path, new_head=True).config.model_type == family


@pytest.mark.parametrize(
    "corrupt_weights",
    [
        lambda weights: {f"module.{name}": weight for name, weight in weights.items()},
        lambda weights: {name: weight for name, weight in weights.items() if "layer.1" not in name},
        lambda weights: weights | {"bert.embeddings.position_embeddings.weight": torch.zeros(3, 32)},
    ],
    ids=["prefixed", "missing layer", "wrong shape"],
)
def test_missing_encoder_weights_are_an_error(tmp_path, corrupt_weights):
    make_model("bert").save_pretrained(tmp_path)
    save_file(corrupt_weights(load_file(tmp_path / "model.safetensors")), tmp_path / "model.safetensors")
    for load_model in (
        lambda: load_masked_lm(tmp_path, new_head=True),
        lambda: load_for_labels(tmp_path, ["a", "b"]),
    ):
        with pytest.raises(UserError, match="of the encoder's weights"):
            load_model()


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_every_arm_starts_from_the_same_new_head_regardless_of_the_checkpoint(tmp_path, family):
    adapted = make_model(family)
    classifier = make_model(family, "cls", seed=1)
    classifier.load_state_dict(adapted.state_dict(), strict=False)
    classifier.config.id2label = {0: "c", 1: "b", 2: "a"}
    loaded_models = []
    for name, model in (("adapted", adapted), ("classifier", classifier)):
        model.save_pretrained(tmp_path / name)
        torch.manual_seed(5)
        loaded_models.append(load_for_labels(tmp_path / name, ["a", "b", "c"]))
    torch.testing.assert_close(loaded_models[0].state_dict(), loaded_models[1].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        loaded_models[0].get_input_embeddings().weight, adapted.get_input_embeddings().weight
    )
    assert loaded_models[1].config.id2label == {0: "a", 1: "b", 2: "c"}


def test_a_directory_without_a_classifier_or_tokenizer_is_rejected(tmp_path):
    make_model("bert").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no trained classifier"):
        load_classifier(tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_a_script_that_the_tokenizer_does_not_support_gives_a_warning(base_overrides, run_cli):
    assert "does not cover" not in run_cli("train", *base_overrides, "arms=[base]")[2]
    rows = [
        {"text": f"정말 재미있는 영화 {index}", "label": label}
        for index, label in enumerate([*TOPIC_WORDS] * 4)
    ]
    write_jsonl(Path("train.jsonl"), rows)
    assert "does not cover the script of train.jsonl" in run_cli("train", *base_overrides, "arms=[base]")[2]


@pytest.mark.filterwarnings("ignore:Recommended")
def test_a_hub_model_whose_tokenizer_is_only_sentencepiece_files_loads(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        options = {"vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=iter(make_texts(200, 0)), model_writer=file, **options)
    processor = SentencePieceProcessor(str(tmp_path / "spiece.model"))
    vocabulary = {processor.id_to_piece(index): index for index in range(len(processor))} | {
        "<pad>": len(processor)
    }
    (tmp_path / "vocabulary").write_text(json.dumps(vocabulary))
    directory = tmp_path / "model"
    MarianTokenizer(
        *(str(tmp_path / name) for name in ("spiece.model", "spiece.model", "vocabulary"))
    ).save_pretrained(directory)
    MarianConfig().save_pretrained(directory)
    assert all(any(map(path.match, _METADATA_PATTERNS)) for path in directory.iterdir())  # what is downloaded
    assert load_tokenizer(directory)("goal star")["input_ids"][:-1] == processor.encode("goal star")
