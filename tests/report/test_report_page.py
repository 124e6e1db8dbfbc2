"""The report's page, tables and model cards."""

import base64
import csv
import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers
from sklearn.metrics import confusion_matrix, f1_score

import lit_adapt
from lit_adapt.methods.linear import stages as linear_stages
from lit_adapt.report.error_analysis import analyze_errors
from lit_adapt.report.formatting import Table
from lit_adapt.report.render import render_latex
from tests.support.factories import make_rows, read_jsonl, write_jsonl

pytestmark = pytest.mark.plots
SCRIPT_LABEL = "<script>document.title='ran'</script>"


@pytest.fixture
def results(base_overrides):
    for name in ("train", "dev", "test"):
        rows = read_jsonl(f"{name}.jsonl")
        write_jsonl(
            Path(f"{name}.jsonl"),
            [
                {"text": f"{row['text']} <b>", "label": row["label"].replace("food", SCRIPT_LABEL)}
                for row in rows
            ],
        )
    return lit_adapt.train(None, [*base_overrides, "arms=[tapt,tfidf]", "seeds=[0,1]"])


def test_the_page_agrees_with_scikit_learn_and_the_model_cards_hold_no_text(results, run_cli):
    prediction_paths = {name: list(map(Path, arm["predictions"])) for name, arm in results["arms"].items()}
    (label_table, fixed_table, _), (confusion,) = analyze_errors(results, prediction_paths)
    adapted_runs, linear_runs = (
        [read_jsonl(path) for path in arm["predictions"]] for arm in results["arms"].values()
    )
    gold = [row["label"] for row in adapted_runs[0]]
    labels = [row[0] for row in label_table.rows]
    predictions = [[row["prediction"] for row in run] for run in (*adapted_runs, *linear_runs)]
    expected = np.mean([f1_score(gold, run, labels=labels, average=None) for run in predictions[:2]], axis=0)
    assert [row[2] for row in label_table.rows] == [f"{100 * score:.1f}" for score in expected]
    assert (confusion.values == confusion_matrix(gold, predictions[2], labels=confusion.rows)).all()
    fixed_count = sum(
        label == linear_label and label not in adapted_labels
        for label, *adapted_labels, linear_label in zip(gold, *predictions, strict=True)
    )
    assert (fixed_table.title, len(fixed_table.rows)) == (f"Rows that tfidf fixed: {fixed_count}", 5)

    with open("run/tables/comparison.csv", newline="") as file:
        assert [row["mean"] for row in csv.DictReader(file)] == [
            f"{100 * arm['mean']:.1f}" for arm in results["arms"].values()
        ]
    model_card = Path("run/models/tapt/README.md").read_text()
    assert ", saved in models/" in Path("run/report.html").read_text()
    assert "| tapt | 2 |" in model_card
    assert "| train rows | 90 |" in model_card
    assert not any(
        text in model_card
        for text in (str(Path.cwd()), *labels, *(row["text"][:20] for row in adapted_runs[0]))
    )

    page = Path("run/report.html").read_text()
    shutil.rmtree("runs/.cache")
    Path("archive").mkdir()
    Path("run").rename("archive/run")
    assert run_cli("report", "archive/run")[0] == 0
    assert Path("archive/run/report.html").read_text() == page
    assert not Path("archive/run/previous").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_shows_the_plots_and_users_text_as_text(results):
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--user-data-dir=profile"]
    offline_option = "--host-resolver-rules=MAP * ~NOTFOUND"
    report, analysis = (
        subprocess.run(
            ["chromium", *options, offline_option, "--dump-dom", Path("run", name).resolve().as_uri()],
            capture_output=True,
            text=True,
            timeout=120,
        ).stdout
        for name in ("report.html", "error-analysis.html")
    )
    assert "<title>run: lit-adapt report</title>" in report
    assert html.escape(SCRIPT_LABEL, quote=False) in analysis
    assert not re.search("<script|<b>", report + analysis)
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', report)} == {"data:"}


def test_latex_escapes_user_text():
    text = render_latex(Table("a\nb", ["x_1"], [[r"[\input{a}] 5% & $"]]))
    assert r"{[}\textbackslash{}input\{a\}] 5\% \& \$ \\" in text.splitlines()
    assert text.startswith("% a\\nb\n")


def read_page(path):
    """Return the text of the page at `path`, with that of its embedded plots."""
    page = Path(path).read_text()
    return page + "".join(base64.b64decode(plot).decode() for plot in re.findall('base64,([^"]*)', page))


def test_shared_pages_hold_no_text_label_or_path(base_overrides, run_cli, monkeypatch):
    def fail_with_user_text(*_, **__):
        raise ValueError(f"cannot parse 'secret row' in {Path.cwd()}")

    for name in ("train", "dev", "test"):
        rows = read_jsonl(f"{name}.jsonl")
        write_jsonl(Path(f"{name}.jsonl"), [{key: f"secret {row[key]}" for key in row} for row in rows])
    monkeypatch.setattr(linear_stages, "run_tfidf", fail_with_user_text)
    verbalizer = json.dumps({"secret food": "soup", "secret space": "moon", "secret sport": "goal"})
    prompt = ["steps.zero_shot.patterns=['{text} secret {mask}']", f"steps.zero_shot.verbalizer={verbalizer}"]
    arms = ["arms=[zero_shot,base,tfidf]", f"model={Path.cwd()}/model", "runs.one.task.metric=accuracy"]
    assert run_cli("train", *base_overrides, *prompt, *arms)[0] == 1
    results = json.loads(Path("run/one/results.json").read_text())
    results["stages"][0] |= {"new_words": 1, "tokens_saved": 0.1, "words": ["secret"], "topics": ["secret"]}
    results["stages"][1] |= {"verbalizer": {"a": ["secret"]}, "generated": 2, "kept": 1, "with_spans": 1}
    results["arms"]["base"]["types"] = {"secret type": {"gold": 1, "f1": 1.0}}
    Path("run/one/results.json").write_text(json.dumps(results))
    assert run_cli("report", "run")[1].count("secret") > 0

    for path in ("run/report.html", "run/one/report.html"):
        page = read_page(path)
        assert "tfidf: results.json has the message" in page
        assert not re.search(f"secret|{re.escape(str(Path.cwd()))}", page)
    analysis = read_page("run/one/error-analysis.html")
    assert all(
        text in analysis for text in ("contains your data", "secret food", "secret type", "secret {mask}")
    )
    assert str(Path.cwd()) not in analysis


@pytest.mark.parametrize("arm", ["frozen", "zero_shot"])
def test_a_model_with_a_backbone_never_loads_with_a_random_head(base_overrides, arm):
    prompt = {"patterns": ["{text} {mask}"], "verbalizer": {"food": "soup", "space": "moon", "sport": "goal"}}
    overrides = [
        *base_overrides,
        f"arms=[{arm}]",
        "task.calibrate=false",  # so that the exports equal the cached model
        "steps.frozen.max_steps=2",
        f"steps.zero_shot={json.dumps(prompt)}",
    ]
    (cached_directory,) = map(Path, lit_adapt.train(None, overrides)["arms"][arm]["models"])
    expected = lit_adapt.load(cached_directory).predict_proba(["moon orbit"])
    for path in list((cached_directory / "backbone").iterdir()):  # the layout of older stages
        path.rename(cached_directory / path.name)
    (cached_directory / "backbone").rmdir()
    lit_adapt.train(None, [*overrides, "run_dir=from_older_stage"])
    for directory in (cached_directory, f"from_older_stage/models/{arm}", f"run/models/{arm}"):
        np.testing.assert_array_equal(lit_adapt.load(directory).predict_proba(["moon orbit"]), expected)
        if directory != cached_directory:
            with pytest.raises((OSError, ValueError), match=r"config\.json"):
                transformers.pipeline("text-classification", directory)


@pytest.mark.slow
def test_each_model_cards_code_runs(base_overrides, monkeypatch, capsys):
    lit_adapt.train(None, [*base_overrides, "arms=[base,frozen,tfidf]", "steps.frozen.max_steps=2"])
    monkeypatch.chdir("run")
    for arm, block_count in (("base", 2), ("frozen", 1), ("tfidf", 1)):
        blocks = re.findall("```python(.*?)```", Path("models", arm, "README.md").read_text(), re.DOTALL)
        assert len(blocks) == block_count
        exec("".join(blocks), {})
        assert re.search(r"\['(food|space|sport)'\]", capsys.readouterr().out)


def test_scores_on_rows_used_for_model_selection_are_never_called_held_out(base_overrides, run_cli):
    overrides = [*base_overrides, "arms=[tfidf]"]
    status, stdout, _ = run_cli("train", *overrides, "task.test=dev.jsonl")
    assert (status, json.loads(Path("run/results.json").read_text())["split"]) == (0, "dev")
    assert "Every row of task.test is also in dev" in stdout
    for text in (
        stdout,
        *(Path("run", name).read_text() for name in ("report.html", "models/tfidf/README.md")),
    ):
        assert "on test" not in text

    shared_rows = [row | {"label": "food"} for row in make_rows(30, 2)[:6]]
    write_jsonl(Path("test.jsonl"), [*shared_rows, *make_rows(60, 3)])
    results = lit_adapt.train(None, [*overrides, "task.more_tests.again=dev.jsonl", "task.metric=accuracy"])
    arm = results["arms"]["tfidf"]
    assert (arm["mean"], arm["without_repeats"]["mean"]) == (pytest.approx(62 / 66), 1)
    for name in ("report.html", "report.md", "models/tfidf/README.md"):
        assert "accuracy on test (6 rows not held out)" in Path("run", name).read_text()
    assert "again (30 rows not held out)" in Path("run/tables/transfer.csv").read_text()
