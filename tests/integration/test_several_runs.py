"""Recipes with several runs, and the bundled recipes."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

import lit_adapt
from lit_adapt.config.runs import load_runs
from lit_adapt.pipeline.runs import plan_runs
from tests.conftest import ROOT
from tests.launch.test_slurm import needs_slurm
from tests.support.factories import make_rows, make_texts, write_jsonl

RECIPE = """
model: model
arms: [tfidf, dapt]
seeds: [0]
run_dir: table
trainer.accelerator: cpu
domain.files: domain.txt
steps: {dapt.max_steps: 2, finetune.max_steps: 2}
task: {train: train.jsonl, test: test.jsonl}
runs:
  first: {published: {dapt: 81.9 ± 1.0}}
  second: {task.test: dev.jsonl, task.metric: accuracy}
"""
PAPER_TASKS = [path.stem for path in (ROOT / "conf/paper/tasks").glob("*.yaml")]


@pytest.fixture
def recipe_path(project_directory):
    Path("table.yaml").write_text(RECIPE, encoding="utf-8")
    return "table.yaml"


def read_overview_table():
    return list(csv.reader(Path("table/tables/overview.csv").read_text(encoding="utf-8-sig").splitlines()))


def test_the_overview_has_each_runs_scores_and_never_those_of_other_settings(recipe_path, run_cli):
    results = lit_adapt.train(recipe_path)
    first_cells, second_cells = (
        [f"{100 * arm['mean']:.1f}" for arm in run["arms"].values()] for run in results["runs"].values()
    )
    assert read_overview_table() == [
        ["run", "score", "tfidf", "dapt"],
        ["first", "macro_f1 on test in %", *first_cells],
        ["first", "published", "-", "81.9 ± 1.0"],
        ["second", "accuracy on test in %", *second_cells],
    ]
    assert [stage["reused"] for stage in results["runs"]["second"]["stages"] if stage["name"] == "dapt"] == [
        True
    ]
    assert "81.9 ± 1.0" in Path("table/report.html").read_text(encoding="utf-8")
    assert "second: dapt" in run_cli("status", "table")[1]
    assert "2 of 2 runs" in run_cli("report", "table")[1]
    assert not lit_adapt.train("table/second/config.yaml")["failures"]

    status, stdout, _ = run_cli("train", recipe_path, "only=first", "arms=[dapt]", "steps.dapt.lr=1e30")
    assert status == 1
    assert "first has no results" in stdout
    assert "second ran with other settings" in stdout
    assert [row[0] for row in read_overview_table()] == ["run", "second"]


def test_a_table_fills_incrementally_and_drops_runs_removed_from_the_recipe(recipe_path, run_cli):
    Path(recipe_path).write_text(RECIPE.replace("run_dir: table", ""), encoding="utf-8")
    first_results, second_results = (
        lit_adapt.train(recipe_path, ["arms=[tfidf]", f"only={name}"]) for name in ("first", "second")
    )
    assert first_results["run_dir"] == second_results["run_dir"]
    stdout = run_cli("report", directory := first_results["run_dir"])[1]
    assert ("2 of 2 runs" in stdout, "other settings" in stdout) == (True, False)

    shutil.rmtree(Path(directory, "first"))
    assert "second: tfidf" in run_cli("status", directory)[1]
    Path(recipe_path).write_text(RECIPE.replace("  first:", "  third:"), encoding="utf-8")
    assert "2 of 2 runs" in run_cli("train", recipe_path, "arms=[tfidf]", f"run_dir={directory}")[1]


def test_per_run_settings_override_shared_settings_and_arguments_override_both(project_directory):
    Path("base.yaml").write_text("{model: base, seeds: [1], arms: [base], task.label: base}")
    Path("all.yaml").write_text(
        "{seeds: [2], arms: [tapt], runs: {a: {extends: base.yaml, arms: [dapt]}, b: }}"
    )
    configs = load_runs("all.yaml", ["task.label=argument", "runs.b.task.label=specific"]).configs
    assert [
        (config.model[:4], config.seeds, config.arms, config.task.label) for config in configs.values()
    ] == [
        ("base", [2], ["dapt"], "argument"),
        ("Face", [2], ["tapt"], "specific"),
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("only=frist", "first"),
        ("runs.frist.model=model", "first"),
        ("runs.second.task.test=none.csv", "runs.second: task.test: there is no file"),
        ("runs.first=null", "only="),
        ("runs.first.run_dir=elsewhere", "run_dir/first"),
        ("run_dir=.", "would overwrite"),
    ],
)
def test_invalid_settings_in_any_run_stop_all_of_them(recipe_path, run_cli, setting, message):
    Path("report.md").write_text("user notes")
    status, _, error = run_cli("train", recipe_path, setting)
    assert (status, message in error) == (2, True)
    assert not Path("runs/.cache/stages").exists()


def test_a_dry_run_queues_a_shared_stage_once(recipe_path, run_cli):
    stdout = run_cli("submit", recipe_path, "--dry-run")[1]
    titles = [line.partition(": ")[2] for line in stdout.splitlines() if line.startswith("# JOB")]
    keys = [key for keys in re.findall(r" job ([0-9a-f,]+) ", stdout) for key in keys.split(",")]
    assert (titles.count("report"), len(set(keys))) == (2, len(keys))
    assert "already queued by another run" in stdout
    assert f"{len(keys)} of {len(keys)} stages" in run_cli("plan", recipe_path)[1]


@needs_slurm
def test_one_submit_fills_the_table(recipe_path, run_cli):
    status, stdout, _ = run_cli("submit", recipe_path, "arms=[tfidf]", "--wait")
    assert (status, "2 of 2 runs" in stdout) == (0, True)
    mean = json.loads(Path("table/second/results.json").read_text())["arms"]["tfidf"]["mean"]
    assert read_overview_table()[-1] == ["second", "accuracy on test in %", f"{100 * mean:.1f}"]


@pytest.fixture
def paper_overrides(project_directory):
    directory = Path("data [2020]")
    for seed, task in enumerate(PAPER_TASKS):
        (directory / task).mkdir(parents=True)
        for index, name in enumerate(("train", "dev", "test", "unlabelled")):
            write_jsonl(directory / task / f"{name}.jsonl", make_rows(12, 10 * seed + index))
    for seed, domain in enumerate(("biomed", "cs", "news", "reviews")):
        (directory / "domains" / domain).mkdir(parents=True)
        test_texts = [
            json.loads((directory / task / "test.jsonl").read_text().splitlines()[0])["text"]
            for task in PAPER_TASKS
        ]
        (directory / "domains" / domain / "0.txt").write_text(
            "\n".join([*make_texts(30, 200 + seed), *test_texts])
        )
    return [f"data_dir={directory}", "model=model"]


def make_plans(recipe, overrides):
    return plan_runs(load_runs(recipe, overrides), download=False).plans


def test_the_papers_tables_need_one_dapt_for_each_domain_and_have_its_figures(paper_overrides):
    tables = [
        make_plans(f"paper/table{table_number}", paper_overrides) for table_number in (3, 5, 6, 7, 8, 9)
    ]
    plans = [plan for table in tables for plan in table.values()]
    assert list(map(len, tables)) == [8, 8, 8, 3, 3, 1]
    assert (
        len({stage.key for plan in plans for stage in plan.stages if stage.step in ("dapt", "not_dapt")}) == 4
    )
    assert all(arm in plan.config.published for plan in plans for arm in plan.arms)
    assert {name for name, plan in tables[1].items() if plan.config.task.metric == "micro_f1"} == {
        "chemprot",
        "rct-20k",
    }
    assert {stage.key for stage in plans[-1].stages} <= {
        stage.key for plan in plans[:-1] for stage in plan.stages
    }


def test_a_table_of_the_paper_trains(paper_overrides):
    results = lit_adapt.train(
        "paper/table8", [*paper_overrides, "only=chemprot", "debug=true", "domain.pool=20"]
    )
    assert not results["failures"]
    assert [stage["texts"] for stage in results["runs"]["chemprot"]["stages"] if stage["step"] == "pool"] == [
        20
    ]


def list_bundled_recipes():
    paths = (path.relative_to(ROOT / "conf") for path in sorted((ROOT / "conf").rglob("*.yaml")))
    return [path.with_suffix("").as_posix() for path in paths]


@pytest.mark.parametrize("recipe", list_bundled_recipes())
def test_every_bundled_recipe_plans(recipe, base_overrides, paper_overrides):
    overrides = ["model=model", "task.train=train.jsonl", "task.test=test.jsonl", "domain.files=domain.txt"]
    if recipe.startswith(("paper/table", "paper/tasks", "paper/domains")):
        overrides = [*paper_overrides, "steps.from.model=model"]
    elif recipe.startswith("paper/pet_"):
        config = load_runs(recipe).configs[""]
        labels = config.steps["pet"].verbalizer or config.steps["pet"].patterns[0]["verbalizer"]
        for seed, name in enumerate(("train", "test")):
            texts = enumerate(make_texts(600, seed))
            rows = [
                dict.fromkeys(config.task.text, text) | {"label": [*labels][index % len(labels)]}
                for index, text in texts
            ]
            write_jsonl(Path(f"{name}.jsonl"), rows)
    elif recipe == "transfer_matrix":
        overrides = ["model=model"]
        for path in (
            Path(domain, f"{name}.txt") for domain in ("ai", "science") for name in ("train", "test")
        ):
            path.parent.mkdir(exist_ok=True)
            path.write_text(
                "".join(f"{path.stem}\tO\n{word}\tB-thing\n\n" for word in ("moon", "goal", "bread"))
            )
    elif recipe == "paper/pet":
        overrides += ["task.shots=2"]
    elif recipe == "quickstart":
        overrides = ["model=model"]
    for plan in make_plans(recipe, overrides).values():
        assert list(plan.arms) == plan.config.arms
        assert any(stage.resource == "ranks" for stage in plan.stages)
