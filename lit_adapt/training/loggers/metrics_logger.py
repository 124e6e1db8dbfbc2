"""The Lightning loggers of a stage."""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lit_adapt.config.cluster import WandbConfig
from lit_adapt.formats.files import write_text
from lit_adapt.training.loggers.history import METRICS_FILE, WANDB_ID_FILE, read_metrics
from lit_adapt.training.loggers.wandb_run import WandbRun


class MetricsLogger(Logger):
    """Writes a stage's metrics to `stage_directory`, and to W&B if `wandb` names a project.

    Only rank 0 has one. The W&B run, whose files are in `run_directory`, starts with the first metric and
    finishes with the `with` block. `run_options` are its `name`, `group`, `job_type` and `config`.
    """

    def __init__(
        self, stage_directory: Path, wandb: WandbConfig, run_directory: Path, **run_options: Any
    ) -> None:
        super().__init__()
        self.stage_directory = stage_directory
        self.run_directory = run_directory
        self._wandb_settings = wandb
        self._run_options = run_options
        self._wandb_run: WandbRun | None = None

    @property
    def name(self) -> str:
        return self._run_options["name"]

    @property
    def version(self) -> int:
        return 0

    @property
    def save_dir(self) -> str:
        return str(self.run_directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._wandb_run:
            self._wandb_run.finish(succeeded=error_type is None)

    def truncate_history(self, update_count: int) -> None:
        """Discard the rows after the first `update_count` updates, from which training resumes."""
        rows = (row for row in read_metrics(self.stage_directory) if 0 < row["update"] <= update_count)
        write_text(self.stage_directory / METRICS_FILE, "".join(json.dumps(row) + "\n" for row in rows))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with (self.stage_directory / METRICS_FILE).open("a") as file:
            file.write(json.dumps({"update": step or 0, **metrics}) + "\n")
        if not self._wandb_settings.project:
            return
        if self._wandb_run is None:
            run_id = self._get_wandb_id()
            self._wandb_run = WandbRun(
                self._wandb_settings, self.run_directory, id=run_id, **self._run_options
            )
        self._wandb_run.log_metrics(metrics, step or 0)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: settings may hold the user's text, so W&B gets only the run's filtered `config`."""

    def _get_wandb_id(self) -> str:
        """Return the run's id, which is stored beside the checkpoints so that a resumed stage reuses it."""
        path = self.stage_directory / WANDB_ID_FILE
        if not path.exists():
            write_text(path, uuid.uuid4().hex[:16])
        return path.read_text()


def make_named_logger(name: str, metrics_logger: MetricsLogger) -> Logger:
    """Return the `tensorboard` or `csv` logger for the stage of `metrics_logger`.

    It writes to `RUN_DIR/name/STAGE/version_N`, with a new version for each attempt.
    """
    directory = metrics_logger.run_directory / name
    if name == "csv":
        return CSVLogger(directory, metrics_logger.name)
    return TensorBoardLogger(directory, metrics_logger.name, default_hp_metric=False)
