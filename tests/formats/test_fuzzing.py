"""Mutated input is parsed or raises UserError. `FUZZ_SECONDS=600` fuzzes each parser for that long."""

import faulthandler
import gzip
import os
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from lit_adapt import UserError
from lit_adapt.config.loader import load_config
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.split_files import read_split
from lit_adapt.formats.spans.files import read_span_rows
from lit_adapt.methods.pet.patterns import parse_pattern
from lit_adapt.pipeline.steps import parse_arm

FRAGMENTS = [
    *"\"',;\t\r\n +-=.:!{}[]&*#|\\01\0\ufeff\u2028\xa0\xe9\u0663\u00b2\U0001f44d",
    *(
        "\r\n",
        "\n\n",
        '""',
        "${a}",
        "???",
        "null",
        "NaN",
        "1e999",
        "9" * 5000,
        "\\ud800",
        "[]",
        "{}",
        "<<",
        "[[",
    ),
    *(
        "base",
        "tapt",
        "pet",
        "{mask}",
        "{sep}",
        "text",
        "label",
        "__label__",
        "B-",
        "O",
        "-DOCSTART-",
        "!!int ",
    ),
]
MIN_ITERATIONS = 300
TASK_TYPES = ["classification", "multilabel", "regression", "seq2seq"]
CONFIG = load_config(None, ["task.train=a.csv"])


def parse_arm_text(text, _, rng):
    parse_arm(text, rng.choice([CONFIG, replace(CONFIG, task=replace(CONFIG.task, train=None))]))


def parse_pattern_text(text, *_):
    parse_pattern(text, ["text", "title"])


def read_span_file(_, path, rng):
    if rng.random() < 0.2:
        list(read_texts(path, ["text"]))
    for row in read_span_rows(path):
        assert all(0 <= span.start < span.end <= len(row.texts[-1]) for span in row.spans)


def read_labelled_file(_, path, rng):
    text_columns, label_column = rng.choice([(["text"], "label"), (["text"], "label"), (["0"], "1")])
    list(read_texts(path, rng.choice([text_columns, ()])))
    read_split(path, text_columns, label_column, rng.choice(TASK_TYPES))


def load_settings(text, path, rng):
    if rng.random() < 0.5:
        load_config(path)
    else:
        load_config(None, text.replace(": ", "=", 1).splitlines()[:1])


SEED_INPUTS = {
    parse_arm_text: [("", "dapt+tapt"), ("", "base+knn+pet"), ("", "dapt+multitask+finetune")],
    parse_pattern_text: [("", "{mask} News: {title} {sep} {text}"), ("", "{{ {text} }} is {mask}.")],
    read_span_file: [
        ("a.txt", "-DOCSTART- O\n\nAnn NNP B-per\nLee NNP I-per\nran VBD O\n\n# note\nOslo\tS-loc\n"),
        ("a.tsv", "1\tAnn\tB-per\n2\tLee\tE-per\n3\t.\tO\n"),
        ("a.json", '[{"text": "Ann ran", "entities": [[0, 3, "per"]]}, {"tokens": ["a"], "tags": ["B-x"]}]'),
        (
            "a.json",
            '{"data": [{"paragraphs": [{"context": "a b", "qas": [{"question": "q", "answers": ["b"]}]}]}]}',
        ),
        ("a.jsonl", '{"context": "a b", "query": "q", "start_position": [0], "end_position": [1]}'),
        ("a.jsonl", '{"text": "<< a >> b [[ c ]]", "label": "r"}'),
    ],
    read_labelled_file: [
        ("a.csv", 'Title\ntext,label\n"one, ""two""\nthree",1\nfour,"[\'a\', 2]"\n'),
        ("a.tsv", 'text\tlabel\n"one\ntwo"\t1\n"three\t2\n'),
        ("a.json", '[{"text": "one", "label": 1},\n {"text": "two", "label": ["a"]}]'),
        ("a.jsonl.gz", '{"text": "one", "label": 1.5}\n{"text": "two", "label": true}\n'),
        ("a.txt", "__label__1 one\n__label__2 __label__3 two\n"),
    ],
    load_settings: [
        (
            "a.yaml",
            "task: &t {train: a.csv, text: [a, b], shots: 2}\nseeds: [0]\nsteps:\n  a: {like: knn, k: 5}\n",
        ),
        (
            "a.yaml",
            "steps.pet: {patterns: ['{mask} {text}'], verbalizer: {a: b}, lr: 1e-5}\nslurm.time: 1-00\n",
        ),
    ],
}


def mutate_text(text, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        stop = start + rng.choice([0, 0, 1, 1, 3, 10])
        replacement = rng.choice([rng.choice(FRAGMENTS), rng.choice(FRAGMENTS), "", text[start:stop] * 2])
        repeat_count = 300 if len(replacement) < 20 and rng.random() < 0.02 else 1
        text = text[:start] + replacement * repeat_count + text[stop:]
    return text


@pytest.mark.parametrize("parse", SEED_INPUTS)
def test_mutated_input_is_parsed_or_raises_user_error(parse, tmp_path):
    rng = random.Random(0)
    deadline = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    attempt_counts = Counter()
    success_counts = Counter()
    try:
        while attempt_counts.total() < MIN_ITERATIONS or time.monotonic() < deadline:
            if attempt_counts.total() % 100 == 0:
                faulthandler.dump_traceback_later(120, exit=True, file=2)
            name, text = seed_input = rng.choice(SEED_INPUTS[parse])
            text = mutate_text(text, rng)
            if name:
                (tmp_path / name).write_bytes(
                    gzip.compress(text.encode()) if ".gz" in name else text.encode()
                )
            attempt_counts[seed_input] += 1
            with suppress(UserError):
                parse(text, tmp_path / name, rng)
                success_counts[seed_input] += 1
    finally:
        faulthandler.cancel_dump_traceback_later()
    print(f"{parse.__name__}: {success_counts.total():,} of {attempt_counts.total():,} inputs were accepted")
    # A parser that rejected, or accepted, every mutation of an input would not have been exercised.
    for seed_input in SEED_INPUTS[parse]:
        assert 0 < success_counts[seed_input] < attempt_counts[seed_input], seed_input
