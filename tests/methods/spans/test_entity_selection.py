"""Selection of entity-dense text, and few-shot samples of entity rows."""

from collections import Counter
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.config.loader import load_config
from lit_adapt.datasets.split import Split
from lit_adapt.datasets.task import make_task
from lit_adapt.formats.spans.records import Span
from lit_adapt.methods.spans.entity_selection import Gazetteer, split_name
from lit_adapt.pipeline.graph import make_plan
from tests.support.factories import read_jsonl, write_jsonl
from tests.support.span_factories import find_stage_with_key, make_entity_rows, write_splits


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("New York and York, or New Yorker", {"New York", "York"}),
        ("the US helped us in New York", {"US", "New York"}),
        ("us and Newark", set()),
        ("k-means or k - means", {"k means"}),
        ("他在北京的US公司", {"北 京", "US"}),
    ],
)
def test_gazetteer_finds_the_longest_whole_word_names(text, expected):
    gazetteer = Gazetteer(map(split_name, ["New York", "York", "US", "k-means", "北京", "()"]))
    assert set(map(" ".join, gazetteer.find_names(text))) == expected


@pytest.mark.slow
def test_entity_dapt_trains_on_dense_texts_and_repeats_the_domain_specific_ones(span_overrides):
    entities = [[0, 3, "PER"], [8, 13, "food"]]
    write_jsonl(Path("train.jsonl"), [{"text": "Ada ate bread", "entities": entities}])
    write_jsonl(Path("test.jsonl"), [{"text": "Ada and Oslo had bread", "entities": entities[:1]}])
    expected = {"Ada left Oslo": 1, "old bread": 2, "Ada sold bread": 3}
    Path("domain.txt").write_text("\n".join([*expected, "Ada saw Ada", "the moon", "Ada and Oslo had bread"]))
    Path("names.txt").write_text("Oslo\n")
    overrides = [
        *span_overrides,
        "task={type: ner, dev: null, dev_fraction: 0}",
        "steps.entity_dapt={entity_lists: names.txt, max_steps: 1}",
        "steps.finetune.max_steps=1",
        "arms=[entity_dapt]",
    ]
    selection = find_stage_with_key(lit_adapt.train(None, overrides), "entity_level_texts")
    assert Counter(row["text"] for row in read_jsonl(Path(selection["dir"], "selected.jsonl"))) == expected
    assert (selection["entity_level_texts"], selection["task_level_texts"]) == (2, 2)


def test_few_shot_samples_have_each_type_and_grow_with_shots():
    rows = [*make_entity_rows(60, 0), {"text": "a rare one", "entities": [[2, 6, "rare"]]}]
    spans = [tuple(Span(*entity) for entity in row["entities"]) for row in rows]
    train = Split(Path("train"), [(row["text"],) for row in rows], spans, list(range(len(rows))), "ner")

    def sample_rows(shots, seed):
        sample = make_task(train, None, train, None, shots).sample_few_shot(seed)
        row_counts = Counter(label for labels in sample.class_names for label in set(labels))
        assert row_counts.pop("rare") == 1
        assert min(row_counts.values()) >= shots
        assert len(set(sample.texts)) == len(sample) <= 3 * shots + 1
        return set(sample.texts)

    assert sample_rows(2, 0) < sample_rows(5, 0) != sample_rows(5, 1)


def test_a_few_shot_run_compares_tagging_with_mrc_by_default(base_overrides):
    write_splits(make_entity_rows)
    config = load_config(None, [*base_overrides, "task={type: ner, shots: 1}", "arms=[]"])
    assert list(make_plan(config, download=False).arms) == ["base", "mrc"]


def test_a_few_shot_run_reweights_its_source_for_each_seed(base_overrides):
    write_splits(make_entity_rows)
    write_jsonl(Path("source.jsonl"), make_entity_rows(20, 5))
    overrides = [
        "task={type: ner, shots: 1}",
        "seeds=[0,1]",
        "steps.multitask={files: source.jsonl, reweight: true}",
        "arms=[multitask]",
    ]
    stages = make_plan(load_config(None, base_overrides + overrides), download=False).stages
    assert [stage.name for stage in stages if stage.kind == "multitask"] == [
        "multitask/seed-0",
        "multitask/seed-1",
    ]


@pytest.mark.slow
def test_a_few_shot_run_selects_with_each_seeds_own_mentions(span_overrides):
    write_splits(make_entity_rows)
    overrides = [
        "task={type: ner, shots: 1}",
        "seeds=[0,1]",
        "steps={entity_dapt: {max_steps: 1}, finetune: {max_steps: 1}}",
        "arms=[entity_dapt]",
    ]
    stages = lit_adapt.train(None, span_overrides + overrides)["stages"]
    assert len({stage["dir"] for stage in stages if "entity_level_texts" in stage}) == 2
