"""`select`, and the arms that train on a selection."""

import csv
import gzip
import random
import subprocess
import sys
from pathlib import Path

import bm25s
import numpy as np
import pytest

import lit_adapt
from lit_adapt.config.loader import load_config
from lit_adapt.data.token_store import TokenStore
from lit_adapt.methods.selection import bm25, search
from lit_adapt.methods.selection.command import load_selection_config
from lit_adapt.pipeline.graph import make_plan
from tests.conftest import ROOT
from tests.support.factories import make_rows, make_texts, read_jsonl, write_jsonl

SMALL_VAMPIRE_OVERRIDES = ["steps.vampire.topics=6", "steps.vampire.max_steps=60"]
SELECT_OVERRIDES = ["task.train=task.txt", "domain.files=pool/*", "model=model", *SMALL_VAMPIRE_OVERRIDES]


def make_topic_texts(topic, text_count, seed):
    return [row["text"] for row in make_rows(3 * text_count, seed) if row["label"] == topic]


def write_lines(name, lines):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def run_select(*settings):
    summary = lit_adapt.select(None, [*SELECT_OVERRIDES, *settings])
    rows = read_jsonl("selected.jsonl")
    assert summary["selected"] == len(rows)
    return rows


def filter_stages(results, step):
    return [stage for stage in results["stages"] if stage["step"] == step]


@pytest.fixture
def pool_files(project_directory):
    """A task about space, and a pool with one file per topic."""
    write_lines("task.txt", make_topic_texts("space", 12, 1))
    for topic in ("food", "space", "sport"):
        write_lines(f"pool/{topic}.txt", ["", *make_topic_texts(topic, 100, 5)])


@pytest.mark.parametrize("method", ["vampire", "bm25", "classifier", "ngram", "auto"])
def test_selected_texts_are_on_topic_distinct_sorted_and_traceable(pool_files, method):
    rows = run_select(f"method={method}", "k=3")
    assert 12 < len({row["text"] for row in rows}) == len(rows) <= 36
    assert np.mean([row["source"] == "pool/space.txt" for row in rows]) > 0.9
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    for row in rows:
        assert list(row) == ["text", "score", "source", "line"]
        assert Path(row["source"]).read_text().split("\n")[row["line"] - 1] == row["text"]


@pytest.mark.parametrize("method", ["vampire", "embedding", "bm25", "classifier", "random"])
def test_budget_is_exact_and_duplicates_and_evaluation_texts_are_excluded(pool_files, method):
    task_texts = make_topic_texts("space", 12, 1)
    test_texts = make_topic_texts("space", 5, 2)
    excluded_texts = make_topic_texts("space", 5, 3)
    write_lines("test.txt", test_texts)
    write_lines("exclude.txt", excluded_texts)
    write_lines(
        "pool/more.txt",
        [
            text.upper().replace(" ", "  ")
            for text in task_texts + test_texts + excluded_texts + make_topic_texts("food", 100, 5)
        ],
    )
    settings = [f"method={method}", "task.test=test.txt", "domain.exclude=exclude.txt"]
    all_texts = [" ".join(row["text"].lower().split()) for row in run_select(*settings, "k=3000")]
    assert len(set(all_texts)) == len(all_texts) > 200
    assert set(all_texts) <= set(make_texts(300, 5))
    assert len(run_select(*settings, "budget=37")) == 37
    assert len(run_select(*settings, "budget=100000")) == len(all_texts)


def test_budget_is_met_when_all_queries_share_their_neighbors(pool_files):
    write_lines("task.txt", [f"orbit {index}" for index in range(10)])
    write_lines("pool/space.txt", [f"orbit x{index}" for index in range(1500)])
    assert len(run_select("method=bm25", "budget=1200")) == 1200


def test_embedding_selection_equals_brute_force_with_plain_transformers_across_shards(
    pool_files, monkeypatch
):
    import torch
    import transformers

    monkeypatch.setattr(search, "MAX_SHARD_ELEMENTS", 32 * 70)
    model = transformers.AutoModel.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")

    def embed_texts(texts):
        means = [
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0) for text in texts
        ]
        return torch.nn.functional.normalize(torch.stack(means))

    texts = make_texts(300, 5)
    nearest_rows = (
        (embed_texts(make_topic_texts("space", 12, 1)) @ embed_texts(texts).T)
        .topk(4)
        .indices.flatten()
        .tolist()
    )
    assert {row["text"] for row in run_select("method=embedding", "k=4")} == {
        texts[row] for row in nearest_rows
    }


def test_bm25_scores_equal_bm25s_and_are_stable_under_sharding(pool_files, monkeypatch):
    write_lines("task.txt", ["rocket moon moon big"])
    texts = make_texts(300, 5)
    index = bm25s.BM25(k1=1.2, b=0.75)
    index.index([text.split() for text in texts], show_progress=False)
    expected = dict(zip(texts, index.get_scores(["rocket", "moon", "moon", "big"]).tolist(), strict=True))
    unsharded_rows = run_select("method=bm25", "k=20")
    assert [row["score"] for row in unsharded_rows] == pytest.approx(
        sorted(expected.values())[::-1][:20], abs=1e-5
    )
    monkeypatch.setattr(bm25, "SHARD_BYTES", 6000)
    sharded_rows = run_select("method=bm25", "k=20", "cache_dir=other")
    assert len({row["text"] for row in unsharded_rows} & {row["text"] for row in sharded_rows}) >= 15


def test_auto_selects_by_content_and_ignores_formatting(pool_files):
    def add_markup(texts):
        return [f"<p>&quot;{text.upper().replace(' ', ' | ')}&quot;<br /></p>" for text in texts]

    write_lines("task.txt", add_markup(make_topic_texts("space", 12, 1)))
    write_lines("pool/food.txt", add_markup(make_topic_texts("food", 100, 5)))
    assert {row["source"] for row in run_select("method=auto", "budget=50")} == {"pool/space.txt"}


@pytest.mark.parametrize("method", ["vampire", "bm25", "auto"])
@pytest.mark.parametrize(
    "topics",
    [
        {"money": "股票 基金 银行 利率 投资", "sport": "足球 比赛 教练 冠军 球队", "separator": ""},
        {"money": "주식 은행 금리 투자 펀드", "sport": "축구 경기 감독 우승 선수", "separator": "에서"},
    ],
    ids=["Chinese", "Korean"],
)
def test_scripts_without_word_delimiters_are_selected_by_topic(project_directory, method, topics):
    rng = random.Random(0)

    def sample_texts(topic, text_count):
        return [topics["separator"].join(rng.choices(topics[topic].split(), k=7)) for _ in range(text_count)]

    write_lines("task.txt", sample_texts("money", 10))
    for topic in ("money", "sport"):
        write_lines(f"pool/{topic}.txt", sample_texts(topic, 100))
    assert {row["source"] for row in run_select(f"method={method}", "k=3")} == {"pool/money.txt"}


def test_split_sentences_keep_their_line_number_and_exclude_test_text(project_directory):
    write_lines("task.txt", ["A comet."])
    write_lines("test.txt", ["It was cold.", "The long sentence that the test file also has in it."])
    documents = [
        "Dr. Lee saw the moon. It was cold. The long sentence that the test file also has in it. She left.",
        "今天很冷。我们回家吧\uff01",
    ]
    Path("pool").mkdir()
    write_jsonl(Path("pool/documents.jsonl"), [{"text": text} for text in documents])
    rows = run_select("method=random", "domain.split_sentences=true", "task.test=test.txt")
    assert {row["text"]: row["line"] for row in rows} == {
        "Dr. Lee saw the moon.": 1,
        "She left.": 1,
        "今天很冷。": 2,
        "我们回家吧\uff01": 2,
    }


def test_sources_and_lines_follow_renamed_files_and_inserted_blank_lines(pool_files):
    previous_rows = run_select("method=auto", "budget=5")
    Path("pool/space.txt").rename("pool/moved.txt")
    assert run_select("method=auto", "budget=5") == [
        row | {"source": "pool/moved.txt"} for row in previous_rows
    ]
    Path("pool/moved.txt").write_text("\n\n" + Path("pool/moved.txt").read_text())
    assert [row["line"] for row in run_select("method=auto", "budget=5")] == [
        row["line"] + 2 for row in previous_rows
    ]


@pytest.mark.slow
def test_select_py_prints_topics_and_neighbors_and_a_second_k_reuses_the_search(pool_files, run_cli):
    process = subprocess.run(
        [sys.executable, ROOT / "select.py", *SELECT_OVERRIDES, "k=2"], capture_output=True, text=True
    )
    assert "coherent topics" in process.stdout
    assert f"For: {make_topic_texts('space', 12, 1)[0]}\n  - " in process.stdout
    status, _, progress = run_cli("select", *SELECT_OVERRIDES, "k=500", "out=more/selected.csv.gz")
    assert (status, progress) == (0, "[1/1] select for knn: k = 500\n")
    with gzip.open("more/selected.csv.gz", "rt") as file:
        assert len(list(csv.DictReader(file))) == 300


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("k=0", "k must be above 0"),
        ("methd=auto", "Did you mean method?"),
        ("method=dsir", "one of auto, bm25, classifier, embedding, ngram, random, vampire"),
        ("out=selected.xyz", ".jsonl, .csv, .tsv or .xlsx"),
        ("out=task.txt/selected.jsonl", "is not a writable directory"),
        ("domain.files=null", "domain.files=FILES"),
        ("domain.files=task.txt", "only the task's own texts"),
        ("domain.files=selected.jsonl", "also an input"),
        ("task.train=empty.txt", "is empty"),
        ("task.train=foreign.txt", "no words in common"),
        ("task.train=foreign.txt method=auto", "no words in common"),
        ("method=embedding model=pool", "has no config.json"),
    ],
)
def test_invalid_settings_name_the_cause_and_keep_the_previous_output(pool_files, run_cli, setting, message):
    previous_rows = run_select("method=bm25")
    write_lines("empty.txt", [""])
    write_lines("foreign.txt", ["zzz qqq"])
    status, _, error = run_cli("select", *SELECT_OVERRIDES, "method=bm25", *setting.split())
    assert status == 2
    assert message in error
    assert read_jsonl("selected.jsonl") == previous_rows


def test_encoder_setting_implies_the_embedding_method():
    assert load_selection_config(None, ["encoder=x"])[0].steps["knn"].method == "embedding"


def test_two_faiss_wheels_and_too_many_neighbors_raise_before_any_stage(pool_files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lit_adapt.methods.selection.config.MAX_NEIGHBOR_COUNT", 10)
        with pytest.raises(lit_adapt.UserError, match="exceed the limit"):
            run_select()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.15")
    with pytest.raises(lit_adapt.UserError, match="pip uninstall -y faiss-cpu faiss-gpu"):
        run_select()
    assert not list(Path("runs/.cache").glob("stages/*/"))


@pytest.mark.slow
def test_arms_share_one_search_and_random_matches_size_and_updates(base_overrides):
    # A long text is several examples, so equal counts of texts alone would not give equal updates.
    write_lines("domain.txt", make_texts(200, 4) + [" ".join(make_texts(20, seed)) for seed in range(10, 40)])
    settings = [
        "steps.knn.k=1",
        "steps.knn.epochs=1",
        "steps.knn.batch_size=8",
        "steps.knn3.like=knn",
        "steps.knn3.k=3",
    ]
    settings += ["steps.selected.max_steps=1", "steps.selected.budget=9", "arms=[knn,knn3,random,selected]"]
    results = lit_adapt.train(None, [*base_overrides, *SMALL_VAMPIRE_OVERRIDES, *settings])
    assert len(filter_stages(results, "vampire")) == len(filter_stages(results, "pool")) == 1
    assert [stage["method"] for stage in filter_stages(results, "search")] == [
        "vampire",
        "random",
        "classifier",
    ]
    knn_count, knn3_count, control_count, selected_count = (
        stage["selected"] for stage in filter_stages(results, "select")
    )
    assert (control_count, selected_count) == (knn_count, 9)
    assert knn_count < min(90, knn3_count)
    (knn_stage,) = filter_stages(results, "knn")
    (control_stage,) = filter_stages(results, "random")
    assert control_stage["updates"] == knn_stage["updates"] == -(-knn_stage["examples"] // 8)
    assert control_stage["examples"] > knn_stage["examples"] + 8 >= 90 + knn_count + 8
    assert f"{knn_count} of 230 distinct domain texts" in Path("run/report.md").read_text()


def test_random_inherits_from_the_selection_in_the_arms(base_overrides):
    def load_random_step(*settings):
        return load_config(
            None, [*base_overrides, "steps.selected.k=7", "steps.selected.lr=1e-3", *settings]
        ).steps["random"]

    assert (
        load_random_step("arms=[dapt+selected,random]").k,
        load_random_step("arms=[selected,random]").lr,
    ) == (7, 1e-3)
    assert load_random_step("arms=[selected,knn,random]").match == "knn"
    assert load_random_step("arms=[selected,knn,random]", "steps.random.match=selected").k == 7
    random_only_plan = make_plan(load_config(None, [*base_overrides, "arms=[random]"]), download=False)
    assert "vampire" not in {stage.kind for stage in random_only_plan.stages}
    with pytest.raises(lit_adapt.UserError, match="match cannot be dapt"):
        load_random_step("steps.random.match=dapt")


def test_the_recipes_for_each_k_share_vampire_and_the_search(base_overrides):
    plans = [
        make_plan(load_config(recipe, base_overrides), download=False).stages
        for recipe in ("paper/knn50", "paper/knn150", "paper/knn500")
    ]
    kinds = ("vampire", "search", "select")
    kinds_by_key = {stage.key: stage.kind for stages in plans for stage in stages}
    assert [list(kinds_by_key.values()).count(kind) for kind in kinds] == [1, 2, 6]
    sweep = make_plan(load_config("knn_sweep", base_overrides), download=False).stages
    assert [sum(stage.kind == kind for stage in sweep) for kind in kinds] == [1, 2, 6]


@pytest.mark.slow
def test_augmented_data_gives_each_example_of_both_stores_once_per_epoch(project_directory):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    task_store, extra_store = (
        lit_adapt.tokenize_corpus(
            make_texts(text_count, text_count), tokenizer, f"tokens{text_count}", max_length=64
        )
        for text_count in (7, 20)
    )
    settings = lit_adapt.MLMStep(batch_size=5, mask_rate=1e-9)
    data_module = lit_adapt.AugmentedDataModule(
        task_store, extra_store, tokenizer, settings, held_out=task_store, num_workers=1
    )
    batches = [micro_batch.tokens for update in data_module.train_dataloader() for micro_batch in update]
    sequences = [ids.tolist() for batch in batches for ids in batch.input_ids.split(batch.lengths)]
    stores = map(TokenStore, ("tokens7", "tokens20"))
    assert sorted(sequences) == sorted(
        store[index].tolist() for store in stores for index in range(len(store))
    )


@pytest.mark.parametrize(
    ("task", "label", "min_fraction"), [("tnews_zh", "sports", 0.2), ("nsmc_ko", "negative", 0.65)]
)
@pytest.mark.parametrize("method", ["auto", "bm25"])
@pytest.mark.slow
def test_real_chinese_and_korean_selections_share_the_queries_label(
    project_directory, public_data_directory, task, label, min_fraction, method
):
    # In a random selection, 1/15 of the Chinese rows and 1/2 of the Korean rows would have `label`.
    train, dev = (
        read_jsonl(public_data_directory / "tasks" / task / f"{split}.jsonl") for split in ("train", "dev")
    )
    write_jsonl(Path("task.jsonl"), [row for row in train if row["label"] == label][:300])
    write_jsonl(Path("pool.jsonl"), dev)
    rows = run_select("task.train=task.jsonl", "domain.files=pool.jsonl", f"method={method}", "budget=50")
    assert np.mean([dev[row["line"] - 1]["label"] == label for row in rows]) > min_fraction
