"""Run the documentation's examples on tiny models and synthetic files with the names that they use."""

import csv
import gzip
import json
import os
import re
import shlex
from pathlib import Path

import pytest

import lit_adapt
from tests.support.factories import make_rows, make_texts, save_model, write_jsonl
from tests.support.hub import HUB_NAMES, use_hub_cache, write_hub_cache
from tests.support.span_factories import make_entity_rows, make_question_rows

LABELS = ["World", "Sports", "Business", "Sci/Tech"]
PAPER_TASKS = (
    "ag",
    "amazon",
    "chemprot",
    "citation_intent",
    "hyperpartisan_news",
    "imdb",
    "rct-20k",
    "sciie",
)
_SLURM_COMMANDS = {
    "sbatch": "cat > /dev/null; echo $$",
    "squeue": "",
    "sinfo": "",
    "scontrol": "",
    "scancel": "",
}


def find_code_blocks(page_text):
    """Return the fenced blocks of a Markdown page, by language."""
    blocks = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page_text, re.DOTALL):
        blocks.setdefault(language, []).append(code)
    return blocks


def read_documentation(root):
    """Return the text of the README and of each page of the manual in the checkout `root`, by file stem."""
    paths = (root / "README.md", *sorted(root.glob("docs/*.md")))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def split_commands(shell_blocks):
    """Return the arguments of each command in `shell_blocks`."""
    lines = "".join(shell_blocks).replace("\\\n", "").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def _make_table_rows(seed):
    columns = ("text", "title", "body", "source", "target", "premise", "hypothesis")
    texts = enumerate(make_texts(48, seed))
    return [dict.fromkeys(columns, text) | {"label": LABELS[index % 4]} for index, text in texts]


def _write_task_files():
    Path("rct").mkdir()
    for seed, name in enumerate(("train", "test", "new", "more", "llm")):
        rows = _make_table_rows(seed)
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for seed, name in enumerate(("train", "dev", "test", "dev300", "test1000", "200", "rest")):
        write_jsonl(Path(f"{name}.jsonl"), _make_table_rows(seed))
        write_jsonl(Path(f"rct/{name}.jsonl"), _make_table_rows(seed))
    with open("questions.csv", "w", newline="") as file:
        texts = enumerate(make_texts(48, seed=30))
        rows = ([text, "which word", "soup", "moon", "AB"[index % 2]] for index, text in texts)
        csv.writer(file).writerows([["passage", "question", "A", "B", "answer"], *rows])


def _write_corpus_files():
    Path("corpus").mkdir()
    names = ("notes", "corpus", "paragraphs", "wiki", "new", "news", "more", "rct/unlabelled", "domain")
    for seed, name in enumerate(names, start=10):
        # "zygote" is not in the tokenizer's vocabulary, so `new_words` finds a word to add.
        Path(f"{name}.txt").write_text("\n".join(f"{text} zygote" for text in make_texts(100, seed)))
    for name in ("corpus/part.txt.gz", "biomed.txt.gz"):
        Path(name).write_bytes(gzip.compress("\n".join(make_texts(100, 20)).encode()))


def _write_span_files():
    for seed, name in enumerate(("train", "dev", "test", "conll")):
        lines = []
        for row in make_entity_rows(12, seed):
            lines += [f"{word} {'B-person' if len(word) > 4 else 'O'}\n" for word in row["text"].split()]
            lines.append("\n")
        Path(f"{name}.txt").write_text("".join(lines))
    for seed, name in enumerate(("squad", "test")):
        Path(f"{name}.json").write_text(json.dumps(make_question_rows(12, seed)))


def _write_paper_files():
    for task in PAPER_TASKS:
        Path("data", task).mkdir(parents=True)
        for split in ("train", "dev", "test"):
            write_jsonl(Path("data", task, f"{split}.jsonl"), make_rows(12, f"{task} {split}"))
    for domain in ("biomed", "cs", "news", "reviews"):
        Path("data/domains", domain).mkdir(parents=True)
        Path("data/domains", domain, "0.txt").write_text("\n".join(make_texts(30, domain)))


def _write_fake_slurm(directory):
    """Write SLURM commands that accept every job and run none."""
    directory.mkdir()
    for name, body in _SLURM_COMMANDS.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """The working directory, with the examples' input files, tiny hub models and a fake SLURM."""
    monkeypatch.chdir(tmp_path)
    _write_task_files()
    _write_corpus_files()
    _write_span_files()
    _write_paper_files()
    Path("site.yaml").write_text("slurm: {partition: gpu}")
    for family in HUB_NAMES:
        save_model(tmp_path / "tiny-models" / family, family)
    write_hub_cache(tmp_path / "hub", tmp_path / "tiny-models")
    use_hub_cache(tmp_path / "hub", monkeypatch)
    _write_fake_slurm(tmp_path / "bin")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return tmp_path


def run_command_examples(blocks, run_cli):
    """Save the recipes in a page's `blocks`, and assert that each of its `lit-adapt` commands succeeds."""
    for recipe in blocks.get("yaml", []):
        if header := re.match(r"# (\S+\.yaml)\n", recipe):
            Path(header[1]).parent.mkdir(exist_ok=True)
            Path(header[1]).write_text(recipe, encoding="utf-8")
    for program, *arguments in split_commands(blocks["sh"]):
        if program != "lit-adapt" or "hf://" in "".join(arguments):  # the hub is tested against a mock
            continue
        if arguments[0] in ("train", "select"):
            arguments.append("debug=true")  # two updates for each stage
        if "paper/table5" in arguments:
            arguments += ["seeds=[0]", "only=chemprot"]
        if "word2vec" in " ".join(arguments):
            pytest.importorskip("gensim", reason="word2vec needs gensim; run `make install-gensim`")
        exit_status, _, error_output = run_cli(*arguments)
        assert exit_status == 0, f"lit-adapt {shlex.join(arguments)}\n{error_output}"


def run_python_examples(blocks, monkeypatch):
    """Execute the Python code in a page's `blocks` as one program, in which `train` has `debug=true`."""
    train = lit_adapt.train

    def train_in_debug_mode(recipe=None, overrides=None):
        if isinstance(overrides, dict):
            return train(recipe, overrides | {"debug": True})
        return train(recipe, [*(overrides or []), "debug=true"])

    monkeypatch.setattr(lit_adapt, "train", train_in_debug_mode)
    exec("\n".join(blocks["python"]), {})
