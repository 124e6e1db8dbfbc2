"""Unpack the release's files, and measure the pinned values through the command line and the Python API."""

import contextlib
import io
import json
import re
import tarfile
from pathlib import Path

import lit_adapt
from lit_adapt.cli import main
from lit_adapt.config.schema import TaskConfig

from .scenarios import RECIPE_ARGUMENTS

DATA_DIRECTORY = Path(__file__).parent / "data"
ARCHIVE = DATA_DIRECTORY / "workspace.tar.xz"
PATH_PLACEHOLDER = b"/placeholder/workspace"
"""Replaces the workspace's absolute path in the archived files."""
LOSS_TOLERANCE = 1e-4
"""Relative. CPUs differ in the order of float32 sums."""
INPUT_PREFIXES = ("data", "paper", "models", "settings", "runs/quickstart")
"""The archived files that no run wrote, and the saved settings."""
# Calibration gives evaluation stages new keys. `regenerate release` runs code that lacks the setting.
UNCALIBRATED_OVERRIDES = ["task.calibrate=false"] if hasattr(TaskConfig, "calibrate") else []


def read_pins(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def replace_path(directory, old_path, new_path):
    """Replace the bytes `old_path` with `new_path` in every file under `directory`."""
    for path in filter(Path.is_file, directory.rglob("*")):
        content = path.read_bytes()
        if old_path in content:
            path.write_bytes(content.replace(old_path, new_path))


def unpack_workspace(directory, prefixes=("",)):
    """Extract the archive's files whose names start with one of `prefixes`, as if written in `directory`."""
    with tarfile.open(ARCHIVE) as archive:
        members = (member for member in archive if member.name.startswith(prefixes))
        archive.extractall(directory, members, filter="data")
    replace_path(directory, PATH_PLACEHOLDER, bytes(directory))


def run_command(*arguments):
    """Run a `lit-adapt` command that must succeed, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_status = main(list(arguments))
    assert exit_status == 0, f"lit-adapt {' '.join(arguments)} exited with status {exit_status}"
    return output.getvalue()


def get_saved_settings_path(scenario):
    return f"settings/{scenario}.yaml"


def render_job_scripts(name):
    """Return the job scripts of `name`, a scenario or a recipe. With an empty cache they list every stage."""
    if name in RECIPE_ARGUMENTS:
        arguments = [name, *RECIPE_ARGUMENTS[name], "seeds=[0]"]
    else:
        arguments = [get_saved_settings_path(name), "run_dir=runs/unused"]
    return run_command(
        "submit",
        "--dry-run",
        *arguments,
        *UNCALIBRATED_OVERRIDES,
        "cache_dir=empty-cache",
        "trainer.accelerator=cpu",
    )


def list_stage_keys(name):
    """Return the stage keys of `name`, a scenario or a recipe."""
    key_lists = re.findall(r" job ([0-9a-f,]{20,}) ", render_job_scripts(name))
    return {key for key_list in key_lists for key in key_list.split(",")}


def train_scenario(scenario, *overrides, calibrate=False):
    """Train with the settings that the release saved for `scenario`, in this process. Return the results."""
    overrides = ["trainer.parallel_stages=1", *([] if calibrate else UNCALIBRATED_OVERRIDES), *overrides]
    results = lit_adapt.train(get_saved_settings_path(scenario), overrides)
    assert results["failures"] == []
    return results


def read_losses(results):
    """Return the logged training and validation losses of each stage in `results` that trains."""
    losses = {}
    for stage in results["stages"]:
        path = Path(stage["dir"]) / "metrics.jsonl"
        for row in map(json.loads, path.read_text().splitlines() if path.exists() else []):
            for metric in ("train_loss", "val_loss", "loss_before", "loss_after"):
                if row.get(metric) is not None:
                    losses[f"{stage['name']}: {metric} at update {row['update']}"] = round(row[metric], 6)
    return losses


def read_test_inputs(scenario):
    """Return the inputs of the test rows of `scenario`, as `predict` takes them."""
    directory = {"ner": "data/entities", "mrc": "data/entities", "qa": "data/questions"}.get(scenario, "data")
    rows = list(map(json.loads, Path(directory, "test.jsonl").read_text().splitlines()))
    if scenario == "qa":
        return [(row["question"], row["context"]) for row in rows]
    if scenario == "multilabel":
        return [(row["text"], row["second_text"]) for row in rows]
    return [row["text"] for row in rows]


def predict_test_inputs(scenario, arm):
    """Return the labels, predictions and any probabilities of the model that `arm` of `scenario` exported."""
    model = lit_adapt.load(f"runs/{scenario}/models/{arm}", accelerator="cpu", precision="32-true")
    inputs = read_test_inputs(scenario)
    outputs = {"labels": list(model.labels), "predictions": model.predict(inputs)}
    if scenario not in ("regression", "seq2seq", "ner", "mrc", "qa"):
        outputs["probabilities"] = model.predict_proba(inputs).tolist()
    return json.loads(json.dumps(outputs), parse_float=lambda text: round(float(text), 6))
