"""Tiny models and synthetic data, so that tests run offline in seconds."""

import json
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ENCODER_FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
DECODER_FAMILIES = ["gpt2", "llama", "mistral", "qwen2"]
TOPIC_WORDS = {
    "food": ["bread", "cheese", "soup", "apple", "oven", "salt"],
    "sport": ["goal", "match", "team", "coach", "race", "ball"],
    "space": ["orbit", "star", "moon", "rocket", "comet", "planet"],
}
FUNCTION_WORDS = ["the", "a", "of", "and", "with", "near", "every", "some", "old", "new", "small", "big"]


def make_rows(row_count, seed):
    """Return `row_count` rows of `text` and `label`. A text has 3 to 5 words of its label's topic."""
    rng = random.Random(seed)
    rows = []
    for index in range(row_count):
        label = list(TOPIC_WORDS)[index % len(TOPIC_WORDS)]
        words = rng.choices(TOPIC_WORDS[label], k=rng.randint(3, 5)) + rng.choices(
            FUNCTION_WORDS, k=rng.randint(3, 8)
        )
        rng.shuffle(words)
        rows.append({"text": " ".join(words), "label": label})
    return rows


def make_texts(text_count, seed):
    return [row["text"] for row in make_rows(text_count, seed)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def make_tokenizer(scheme="bpe", token_types=False, style="encoder", max_vocabulary_size=400):
    """Return a tokenizer trained on synthetic text.

    `scheme` is `wordpiece`, byte-level `bpe` or SentencePiece's `unigram`. `style` selects the special
    tokens: `encoder`, `decoder` or `t5`. With `token_types`, it also returns `token_type_ids`.
    """
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    options = {"special_tokens": special_tokens, "show_progress": False}
    if scheme == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(vocab_size=min(200, max_vocabulary_size), **options)
    elif scheme == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=max_vocabulary_size, initial_alphabet=alphabet, **options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=min(100, max_vocabulary_size), unk_token="<unk>", **options
        )
    tokenizer.train_from_iterator(make_texts(200, 0), trainer)
    if style != "encoder":
        return _wrap_eos_tokenizer(tokenizer, style)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    token_options = dict(
        zip(["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"], special_tokens, strict=True)
    )
    input_names = ["input_ids", "attention_mask", *(["token_type_ids"] if token_types else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=input_names, **token_options
    )


def _wrap_eos_tokenizer(tokenizer, style):
    token_options = {"eos_token": "</s>", "unk_token": "<unk>"}
    if style == "t5":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 2)]
        )
        token_options |= {
            "pad_token": "<pad>",
            "extra_special_tokens": [f"<extra_id_{index}>" for index in range(10)],
        }
    input_names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=input_names, **token_options
    )


def make_config(family, dropout=0.0, **config_overrides):
    """Return a tiny configuration of `family`, with every dropout rate set to `dropout`."""
    options = {"vocab_size": 400, "pad_token_id": 1, "max_position_embeddings": 66}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    if family == "distilbert":
        options |= {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
        dropout_fields = ["dropout", "attention_dropout", "seq_classif_dropout"]
    elif family == "modernbert":
        options |= sizes | {"num_hidden_layers": 3, "global_attn_every_n_layers": 3, "local_attention": 6}
        options |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
        dropout_fields = ["attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"]
    elif family == "t5":
        options = {"vocab_size": 400, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        options |= {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        dropout_fields = ["dropout_rate"]
    elif family == "bart":
        options |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
        options |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
        dropout_fields = ["dropout"]
    elif family == "gpt2":
        options |= {"n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 2, "eos_token_id": 2}
        dropout_fields = ["resid_pdrop", "embd_pdrop", "attn_pdrop"]
    elif family in (*DECODER_FAMILIES, "gpt_neox"):
        options |= sizes | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 2}
        options |= {"sliding_window": 5} if family == "mistral" else {}
        dropout_fields = ["attention_dropout"]
    else:
        options |= sizes
        dropout_fields = ["hidden_dropout_prob", "attention_probs_dropout_prob"]
    return transformers.AutoConfig.for_model(
        family, **options | dict.fromkeys(dropout_fields, dropout) | config_overrides
    )


def is_decoder(family):
    return family in (*DECODER_FAMILIES, "gpt_neox")


def make_model(family, head="mlm", dropout=0.0, seed=0, **config_overrides):
    """Return a tiny model of `family`: its language model if `head` is `mlm`, and otherwise a classifier."""
    torch.manual_seed(seed)
    if head == "mlm":
        auto_class_suffix = (
            "Seq2SeqLM" if family in ("t5", "bart") else "CausalLM" if is_decoder(family) else "MaskedLM"
        )
        return getattr(transformers, f"AutoModelFor{auto_class_suffix}").from_config(
            make_config(family, dropout, **config_overrides)
        )
    config = make_config(family, dropout, **{"num_labels": 3} | config_overrides)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def save_model(directory, family, head="mlm", max_vocabulary_size=400, **config_overrides):
    """Save a tiny model with dropout and its tokenizer to `directory`, and return `directory`."""
    make_model(family, head, dropout=0.1, **config_overrides).save_pretrained(directory)
    is_bert = family in ("bert", "electra")
    scheme = "wordpiece" if is_bert else "unigram" if family == "t5" else "bpe"
    style = "decoder" if is_decoder(family) else "t5" if family == "t5" else "encoder"
    make_tokenizer(scheme, is_bert, style, max_vocabulary_size).save_pretrained(directory)
    return directory


def make_multilabel_rows(row_count, seed):
    """Return rows with zero to two topics as their `label`, and three words of each."""
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        topics = sorted(rng.sample(sorted(TOPIC_WORDS), rng.randint(0, 2)))
        words = [rng.choice(TOPIC_WORDS[topic]) for topic in topics for _ in range(3)]
        rows.append({"text": " ".join([*words, *rng.choices(FUNCTION_WORDS, k=5)]), "label": topics})
    return rows
