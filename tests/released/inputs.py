"""Write the synthetic data and tiny models that `regenerate.py` archives. The tests read the archive."""

import csv
import json
import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TOPIC_WORDS = {
    "food": ["bread", "cheese", "soup", "apple", "oven", "salt"],
    "sport": ["goal", "match", "team", "coach", "race", "ball"],
    "space": ["orbit", "star", "moon", "rocket", "comet", "planet"],
}
FUNCTION_WORDS = ["the", "a", "of", "and", "with", "near", "every", "some", "old", "new", "small", "big"]
SPLIT_SIZES = {"train": 24, "dev": 9, "test": 6}
PAPER_TASKS = "ag amazon chemprot citation_intent hyperpartisan_news imdb rct-20k rct-sample sciie".split()  # noqa: SIM905
PET_LABELS = {
    "ag_news": ["World", "Sports", "Business", "Sci/Tech"],
    "mnli": ["contradiction", "entailment", "neutral"],
    "yahoo": [str(label) for label in range(1, 11)],
    "yelp": [str(label) for label in range(1, 6)],
}


def make_text(generator, topic):
    words = generator.choices(TOPIC_WORDS[topic], k=generator.randint(3, 5))
    words += generator.choices(FUNCTION_WORDS, k=generator.randint(3, 7))
    generator.shuffle(words)
    return " ".join(words)


def make_rows(row_count, seed):
    """Return rows with a target column for each task type that has no spans."""
    generator = random.Random(seed)
    topics = list(TOPIC_WORDS)
    rows = []
    for index in range(row_count):
        topic = topics[index % 3]
        next_topic = topics[(index + 1) % 3]
        text = make_text(generator, topic)
        rows.append(
            {
                "text": text,
                "second_text": make_text(generator, next_topic),
                "label": topic,
                "topics": [topic, next_topic][: 1 + index % 2],
                "score": len(text) / 10,
                "summary": " ".join(text.split()[:2]),
            }
        )
    return rows


def make_texts(text_count, seed):
    return [row["text"] for row in make_rows(text_count, seed)]


def make_entity_rows(row_count, seed):
    """Return rows in which the first two topic words are entities of their topic."""
    rows = []
    for row in make_rows(row_count, seed):
        entities = []
        start = 0
        for word in row["text"].split():
            if word not in FUNCTION_WORDS:
                entities.append([start, start + len(word), row["label"]])
            start += len(word) + 1
        rows.append({"text": row["text"], "entities": entities[:2]})
    return rows


def make_question_rows(row_count, seed):
    rows = []
    for row in make_entity_rows(row_count, seed):
        start, end, topic = row["entities"][0]
        answer = {"text": row["text"][start:end], "answer_start": start}
        rows.append({"question": topic, "context": row["text"], "answers": [answer]})
    return rows


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_jsonl(path, rows):
    write_lines(path, map(json.dumps, rows))


def write_csv(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["text", "label"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def write_conll(path, rows):
    lines = []
    for row in rows:
        lines += [
            f"{word} {'O' if word in FUNCTION_WORDS else 'B-' + row['label']}" for word in row["text"].split()
        ]
        lines.append("")
    write_lines(path, lines)


def write_task_data():
    """Write the files that the scenarios name to `data/`."""
    for split, row_count in SPLIT_SIZES.items():
        write_jsonl(f"data/{split}.jsonl", make_rows(row_count, split))
        write_jsonl(f"data/entities/{split}.jsonl", make_entity_rows(row_count, split))
        write_jsonl(f"data/questions/{split}.jsonl", make_question_rows(row_count, split))
    write_jsonl("data/entities/source.jsonl", make_entity_rows(12, "source"))
    write_jsonl("data/questions/source.jsonl", make_question_rows(12, "source"))
    write_jsonl("data/unlabelled.jsonl", make_rows(30, "unlabelled"))
    write_csv("data/other.csv", make_rows(12, "other"))
    write_lines("data/domain.txt", make_texts(48, "domain"))
    documents = (". ".join(map(str.capitalize, make_texts(3, seed))) + "." for seed in range(12))
    write_lines("data/documents.txt", documents)
    # With these labels, training worsens the dev score, so an early validation is the best one.
    rows = make_rows(9, "dev")
    write_jsonl(
        "data/mislabelled.jsonl",
        [row | {"label": rows[index - 1]["label"]} for index, row in enumerate(rows)],
    )
    vectors = [
        f"{word} {topic_index} {word_index / 10} {(topic_index - 1) ** 2}"
        for topic_index, words in enumerate(TOPIC_WORDS.values())
        for word_index, word in enumerate(words)
    ]
    write_lines("data/vectors.txt", vectors)


def write_recipe_data():
    """Write the files that the recipes in `conf/` name."""
    for task in PAPER_TASKS:
        for split in (*SPLIT_SIZES, "unlabelled"):
            write_jsonl(f"paper/{task}/{split}.jsonl", make_rows(6, f"{task} {split}"))
    for domain in ("biomed", "cs", "news", "reviews"):
        write_lines(f"paper/domains/{domain}/0.txt", make_texts(12, domain))
    columns = ("text", "title", "body", "premise", "hypothesis", "question", "answer")
    for task, labels in PET_LABELS.items():
        for split, row_count in (("train", 120), ("test", 10)):
            rows = [
                dict.fromkeys(columns, text) | {"label": labels[index % len(labels)]}
                for index, text in enumerate(make_texts(row_count, f"pet {split}"))
            ]
            write_jsonl(f"paper/pet_{task}/{split}.jsonl", rows)
    for split, row_count in SPLIT_SIZES.items():
        # The quick start keeps existing sample files, so its keys do not depend on SciPy's version.
        write_csv(f"runs/quickstart/data/{split}.csv", make_rows(row_count, split))
        for domain in ("ai", "science"):
            write_conll(f"paper/{domain}/{split}.txt", make_rows(6, f"{domain} {split}"))
    write_lines("runs/quickstart/data/domain.txt", make_texts(48, "domain"))


def make_tokenizer(family):
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = list(string.ascii_letters + string.digits + string.punctuation)
    trainer = trainers.BpeTrainer(
        vocab_size=200, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*make_texts(200, "tokenizer"), *list(TOPIC_WORDS) * 300], trainer)
    options = {"unk_token": "<unk>", "model_input_names": ["input_ids", "attention_mask"]}
    if family == "gpt2":
        options |= {"eos_token": "</s>"}
    elif family == "t5":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 2)]
        )
        sentinels = [f"<extra_id_{index}>" for index in range(10)]
        options |= {"eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": sentinels}
    else:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
        )
        options |= {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
        options["model_input_names"] += ["token_type_ids"] if family == "bert" else []
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def write_model(directory, family, dropout=0.0):
    """Write a one-layer model. Its weights are large, so that its outputs depend on its input."""
    tokenizer = make_tokenizer(family)
    options = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2}
    if family == "t5":
        model_class = transformers.AutoModelForSeq2SeqLM
        options |= {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        options |= {"decoder_start_token_id": 1, "dropout_rate": dropout}
    elif family == "gpt2":
        model_class = transformers.AutoModelForCausalLM
        options |= {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 66, "bos_token_id": 2}
        options |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        options |= {"initializer_range": 0.4}
    else:
        model_class = transformers.AutoModelForPreTraining
        options |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        options |= {"intermediate_size": 16, "max_position_embeddings": 66, "initializer_range": 0.4}
        options |= dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    torch.manual_seed(0)
    model_class.from_config(transformers.AutoConfig.for_model(family, **options)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def write_inputs():
    """Write all data files and models to the working directory."""
    write_task_data()
    write_recipe_data()
    for family in ("roberta", "bert", "gpt2", "t5"):
        write_model(f"models/{family}", family)
    for family in ("roberta", "t5"):
        write_model(f"models/{family}-dropout", family, dropout=0.2)
