"""Fixtures that all tests share, and the division into a fast and a slow tier."""

import functools
import gc
import os
import shutil
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import pytest
import torch
from hypothesis import settings

from lit_adapt.cli import main
from lit_adapt.nn import attention
from tests.support.examples import example_directory  # noqa: F401
from tests.support.factories import make_rows, make_texts, save_model, write_jsonl

# More threads do not speed up tiny models, and slow them down under CPU contention.
torch.set_num_threads(1)
settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("repeatable")

ROOT = Path(__file__).parent.parent
BASE_OVERRIDES = [
    "model=model",
    "task.train=train.jsonl",
    "task.dev=dev.jsonl",
    "task.test=test.jsonl",
    "domain.files=domain.txt",
    "seeds=[0]",
    "run_dir=run",
    "trainer.accelerator=cpu",
    "trainer.parallel_stages=1",
    "steps.finetune.max_steps=3",
    "steps.dapt.max_steps=2",
    "steps.tapt.max_steps=2",
    "steps.curated.max_steps=2",
]


def _is_integration_test(item):
    return item.path.is_relative_to(ROOT / "tests" / "integration")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects tests
def pytest_collection_modifyitems(items):
    for item in filter(_is_integration_test, items):
        item.add_marker(pytest.mark.slow)
    # The longest files start first, so that the test processes finish at about the same time.
    items.sort(key=lambda item: not _is_integration_test(item))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # garbage collection takes a fifth of the time to import the test modules
    try:
        return (yield)
    finally:
        gc.freeze()  # so that the garbage collection after each stage skips the imported modules
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise Triton reports its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def _cache_lightning_entry_points():
    """Each new Trainer reads the metadata of all installed packages, which is a tenth of a tiny run."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Importing Lightning only for this would add seconds to a session that does not train.
        if registry := sys.modules.get("lightning.fabric.utilities.registry"):
            monkeypatch.setattr(registry, "entry_points", functools.cache(registry.entry_points))
        yield


@pytest.fixture(autouse=True)
def _disable_plots_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("lit_adapt.report.page.draw_plots", lambda _: {})


@pytest.fixture(scope="session")
def project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    save_model(directory / "model", "roberta")
    for split, row_count, seed in (("train", 90, 1), ("dev", 30, 2), ("test", 60, 3)):
        write_jsonl(directory / f"{split}.jsonl", make_rows(row_count, seed))
    (directory / "domain.txt").write_text("\n".join(make_texts(200, 4)) + "\n")
    return directory


@pytest.fixture
def project_directory(project_template, tmp_path, monkeypatch):
    """The working directory, with a tiny model, three labelled splits and a domain corpus."""
    shutil.copytree(project_template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def base_overrides(project_directory):
    """Settings for a run of a few updates in `project_directory`."""
    return list(BASE_OVERRIDES)


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command in this process, and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_status = main(list(map(str, arguments)))
        return exit_status, *capsys.readouterr()

    return run_command


@pytest.fixture(params=["cpu", "cuda path on cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda path on cpu":
        monkeypatch.setattr(attention, "attend_in_groups", attention.attend_padded)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def public_data_directory():
    directory = Path(os.environ.get("LIT_ADAPT_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the public data sets; set LIT_ADAPT_DATA to their directory")
    return directory
