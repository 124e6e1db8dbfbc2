"""Checks that a run overwrites neither its inputs nor a file that it does not own."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lit_adapt.config.loader import SAVED_HEADER
from lit_adapt.errors import UserError
from lit_adapt.formats.files import expand_user_path, read_versioned_json
from lit_adapt.formats.run_files import TOP_LEVEL_FILES
from lit_adapt.pipeline.debugging import DEBUG_CACHE_DIRECTORY
from lit_adapt.pipeline.input_paths import list_input_files

if TYPE_CHECKING:
    from lit_adapt.pipeline.graph import Plan

EXPORT_ROOTS = ("models", "predictions")
RUN_STATUS_FILE = "run-status.json"
"""In a run directory from the moment that a run starts there."""


def list_input_paths(plan: "Plan") -> list[Path]:
    """Return the data files, the steps' other files and the local model directories that `plan` reads."""
    steps = (
        plan.config.steps[name]
        for name in {stage.step for stage in (*plan.stages, *plan.preview_stages)} & plan.config.steps.keys()
    )
    step_files = [expand_user_path(name) for step in steps for name in step.list_input_files()]
    models = filter(None, (stage.base_model for stage in (*plan.stages, *plan.preview_stages)))
    model_directories = {model.directory for model in models if model.directory}
    return [*model_directories, *list_input_files(plan.config), *step_files]


def _check_export_links(plan: "Plan") -> None:
    """Raise if a symbolic link to exports is broken, or shared with the run that this one is a copy of."""
    run_dir = original_dir = plan.run_dir
    arms = set(plan.arms)
    with suppress(UserError, OSError, KeyError):
        original_dir = Path(read_versioned_json(run_dir / RUN_STATUS_FILE, 1)["run_dir"])
        arms.update(read_versioned_json(run_dir / "results.json", 1)["arms"])
    paths = (run_dir / root / name for root in EXPORT_ROOTS for name in ("", *sorted(arms)))
    for link in filter(Path.is_symlink, paths):
        if not link.exists():
            raise UserError(f"{link} links to {link.readlink()}, which does not exist. Repair or remove it.")
        original_path = original_dir / link.relative_to(run_dir)
        if original_dir.resolve() != run_dir and original_path.resolve() == link.resolve():
            raise UserError(
                f"{link} links to files of the run in {original_dir}, which this run would replace. "
                "Remove the link, or replace it with a copy."
            )


def check_overwrites(plan: "Plan") -> None:
    """Raise a `UserError` if the run would overwrite one of its inputs, or a file that no run wrote."""
    exports = [plan.run_dir / root / arm for arm in plan.arms for root in EXPORT_ROOTS]
    output_paths = [plan.run_dir / name for name in TOP_LEVEL_FILES] + exports
    replaced_paths = {path.resolve() for path in (*output_paths, plan.run_dir / DEBUG_CACHE_DIRECTORY)}
    for path in list_input_paths(plan):
        resolved_path = path.resolve()
        if not replaced_paths.isdisjoint([resolved_path, *resolved_path.parents]):
            raise UserError(
                f"This run would overwrite its input {path}. Set another run_dir, or name a copy."
            )
    _check_export_links(plan)
    settings_path = plan.run_dir / "config.yaml"
    has_saved_settings = settings_path.is_file() and settings_path.read_bytes().startswith(
        SAVED_HEADER.encode()
    )
    if not (has_saved_settings or (plan.run_dir / RUN_STATUS_FILE).is_file()):
        for path in output_paths:
            if path.exists():
                raise UserError(
                    f"This run would overwrite {path}, which no run wrote. Choose another run_dir."
                )
