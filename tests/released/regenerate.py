"""Write `data/`. In the repository's root, run `python -m tests.released.regenerate TARGET`.

| TARGET | Writes | When to run it |
|---|---|---|
| `defaults` | `changed_recipe_keys.json` | A default or a recipe in `conf/` changed on purpose |
| `keys` | `changed_scenario_keys.json` | A stage's version was raised, because its result changed |
| `losses` | `changed_losses.json`, `dropout_losses.json` | Training changed on purpose |
| `release` | The rest, with the code of `RELEASE_COMMIT` | A scenario changed. Then run the other three |

Every line that the first three add is a change that users notice, and needs a changelog entry.
"""

import argparse
import contextlib
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.hub import write_hub_cache

from . import scenarios

RELEASE_COMMIT = "6632a69"
ROOT = Path(__file__).parents[2]


def write_pins(name, pins):
    from .workspace import DATA_DIRECTORY

    (DATA_DIRECTORY / f"{name}.json").write_text(json.dumps(pins, indent=1) + "\n", encoding="utf-8")


def train_with_release(name, cache_directory, run_directory):
    import lit_adapt

    settings = {
        "model": "models/roberta",
        "seeds": [0],
        "trainer": {"accelerator": "cpu", "precision": "32-true"},
    }
    settings |= scenarios.SCENARIOS[name] | {"cache_dir": cache_directory, "run_dir": run_directory}
    results = lit_adapt.train(overrides=settings)
    assert results["failures"] == [], results["failures"]
    return results


def interrupt_training(name):
    """Train the scenario `name`, and send it SIGINT after `INTERRUPTED_UPDATE` updates."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = []

    def count_update(*_):
        updates.append(None)
        if len(updates) == scenarios.INTERRUPTED_UPDATE:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count_update), contextlib.suppress(KeyboardInterrupt):
        train_with_release(name, "cache", f"runs/{name}")


def get_stage_names_by_key(name):
    """Return the names of the stages of `name` by key. The release submits one job for each stage."""
    from .workspace import render_job_scripts

    jobs = re.findall(
        r"^# JOB\d+: ([^\n]*)\nsbatch .*? lit_adapt job (\w+) ",
        render_job_scripts(name),
        re.MULTILINE | re.DOTALL,
    )
    return {key: title for title, key in jobs if key != "report"}


def write_archive(directory):
    from .workspace import ARCHIVE, PATH_PLACEHOLDER, replace_path

    def remove_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)

    shutil.rmtree(directory / "cache" / "files")  # keyed by absolute path and inode times, so never reused
    replace_path(directory, bytes(directory), PATH_PLACEHOLDER)
    with tarfile.open(ARCHIVE, "w:xz", format=tarfile.GNU_FORMAT) as archive:
        for name in ("data", "paper", "models", "settings", "runs", "cache"):
            archive.add(directory / name, name, filter=remove_metadata)


def extract_examples(checkout):
    """Return the shell, YAML and Python blocks of each page of the user documentation in `checkout`."""
    examples = {}
    for path in (checkout / "README.md", *sorted(checkout.glob("docs/*.md"))):
        blocks = re.findall(r"```(sh|yaml|python)\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)
        for language, code in blocks:
            examples.setdefault(path.stem, {}).setdefault(language, []).append(code.splitlines())
    recipe = (checkout / "benchmarks" / "rct.yaml").read_text(encoding="utf-8")
    examples["results"]["yaml"] = [["# benchmarks/rct.yaml", *recipe.splitlines()]]
    return examples


def pin_release(checkout):
    """Write the archive and the released values, with the package in `checkout`."""
    from . import inputs, workspace

    inputs.write_inputs()
    write_hub_cache(Path("hub"), Path("models"))
    Path("settings").mkdir()
    losses = {}
    predictions = {}
    summaries = {}
    for name in scenarios.SCENARIOS:
        is_stored = name in scenarios.STORED_SCENARIOS
        run_directory = f"runs/{name}" if is_stored else f"unarchived/{name}"
        results = train_with_release(name, "cache" if is_stored else "unarchived/cache", run_directory)
        shutil.copy(f"{run_directory}/config.yaml", workspace.get_saved_settings_path(name))
        if name in scenarios.LOSS_SCENARIOS:
            losses[name] = workspace.read_losses(results)
        if is_stored:
            predictions[name] = {arm: workspace.predict_test_inputs(name, arm) for arm in results["arms"]}
        if name in scenarios.INTERRUPTED_SCENARIOS:
            (stage,) = (stage for stage in results["stages"] if "updates" in stage)
            fields = ("updates", "tokens", "validations", "best_update", "loss_before", "loss_after")
            summaries[name] = {field: stage[field] for field in fields if field in stage}
            if "best_update" in stage:
                shutil.copytree(run_directory, f"runs/{name}")
                summaries[name]["outputs"] = workspace.predict_test_inputs(name, "base")
                shutil.rmtree(f"runs/{name}")
            interrupt_training(name)
    write_pins("losses", losses)
    write_pins("predictions", predictions)
    write_pins("uninterrupted_summaries", summaries)
    write_pins("scenario_keys", {name: get_stage_names_by_key(name) for name in scenarios.SCENARIOS})
    write_pins("recipe_keys", {name: get_stage_names_by_key(name) for name in scenarios.RECIPE_ARGUMENTS})
    write_pins("examples", extract_examples(checkout))
    write_archive(Path.cwd())


def pin_changed_keys(pins_name):
    """Write how the current stage keys differ from the released ones in the file `pins_name`."""
    from .workspace import list_stage_keys, read_pins

    changes = {}
    for name, released_keys in read_pins(pins_name).items():
        keys = list_stage_keys(name)
        if keys != set(released_keys):
            obsolete_keys = {key: stage_name for key, stage_name in released_keys.items() if key not in keys}
            changes[name] = {"obsolete": obsolete_keys, "added": sorted(keys - set(released_keys))}
    write_pins(f"changed_{pins_name}", changes)


def pin_changed_losses():
    """Write the current losses that differ from the released ones, and all losses with dropout."""
    from .workspace import LOSS_TOLERANCE, read_losses, read_pins, train_scenario

    changes = {}
    for name, released_losses in read_pins("losses").items():
        for label, loss in read_losses(train_scenario(name, "cache_dir=cache")).items():
            if label in released_losses and not math.isclose(
                loss, released_losses[label], rel_tol=LOSS_TOLERANCE
            ):
                changes.setdefault(name, {})[label] = loss
    write_pins("changed_losses", changes)
    dropout_losses = {
        name: read_losses(train_scenario(name, *overrides))
        for name, overrides in scenarios.DROPOUT_OVERRIDES.items()
    }
    write_pins("dropout_losses", dropout_losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=["defaults", "keys", "losses", "release"])
    target = parser.parse_args().target
    with tempfile.TemporaryDirectory() as temporary_name, contextlib.chdir(temporary_name):
        directory = Path.cwd()
        # huggingface_hub reads these on import, and `checkout` must precede the import of lit_adapt.
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(directory / "hub"))
        if target == "release":
            checkout = directory / "checkout"
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE_COMMIT])
            with tarfile.open(fileobj=io.BytesIO(archive)) as source:
                source.extractall(checkout, filter="data")
            # As in a wheel. Otherwise an editable install supplies the current job template.
            shutil.copytree(checkout / "slurm", checkout / "lit_adapt" / "slurm")
            sys.path.insert(0, str(checkout))
            pin_release(checkout)
            return
        from .workspace import INPUT_PREFIXES, unpack_workspace

        unpack_workspace(directory, INPUT_PREFIXES)
        write_hub_cache(directory / "hub", directory / "models")
        if target == "losses":
            pin_changed_losses()
        else:
            pin_changed_keys("recipe_keys" if target == "defaults" else "scenario_keys")


if __name__ == "__main__":
    main()
