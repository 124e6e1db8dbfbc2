"""Synthetic entities and questions that a tiny model can learn."""

import random
import re
from pathlib import Path

from tests.support.factories import FUNCTION_WORDS, TOPIC_WORDS, write_jsonl

SCHEDULE = "{max_steps: 100, lr: 1e-2, batch_size: 32}"
"""Enough training for the tiny model to learn these rows."""


def make_entity_rows(row_count, seed, nested=False, label=None):
    """Return `row_count` rows with two entities, each a run of one topic's words.

    Their type is `label`, or else the topic. `nested` adds an entity of the type `pair` around both.
    """
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        topics = rng.sample(sorted(TOPIC_WORDS), 2)
        gaps = [" ".join(rng.choices(FUNCTION_WORDS[:4], k=rng.randint(1, 3))) for _ in range(3)]
        mentions = [" ".join(rng.choices(TOPIC_WORDS[topic], k=rng.randint(1, 2))) for topic in topics]
        text = f"{gaps[0]} {mentions[0]} {'with' if nested else gaps[1]} {mentions[1]} {gaps[2]}"
        ranges = [re.search(rf"\b{mention}\b", text).span() for mention in mentions]
        entities = [[*ranges[0], label or topics[0]], [*ranges[1], label or topics[1]]]
        rows.append({"text": text, "entities": entities + [[ranges[0][0], ranges[1][1], "pair"]] * nested})
    return rows


def make_question_rows(row_count, seed, unanswerable=False):
    """Return `row_count` rows. The question `old` asks for the food entity, and `new` for sport."""
    questions = []
    for index, row in enumerate(make_entity_rows(3 * row_count, seed)):
        question, topic = (("old", "food"), ("new", "sport"))[index % 2]
        spans = [entity for entity in row["entities"] if entity[2] == topic]
        answers = [{"text": row["text"][start:end], "answer_start": start} for start, end, _ in spans]
        questions += [{"question": question, "context": row["text"], "answers": answers}] * bool(
            answers or unanswerable
        )
    return questions[:row_count]


def find_stage_with_key(results, key):
    """Return the first stage of `results` whose summary has `key`."""
    return next(stage for stage in results["stages"] if key in stage)


def write_splits(make_rows, **options):
    """Write train, dev and test files of `make_rows(row_count, seed, **options)`. Return the test rows."""
    for seed, (name, row_count) in enumerate([("train", 150), ("dev", 20), ("test", 30)]):
        write_jsonl(Path(f"{name}.jsonl"), rows := make_rows(row_count, seed, **options))
    return rows
