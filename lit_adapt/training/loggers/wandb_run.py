"""One Weights & Biases run, through Lightning's logger. A W&B error never stops training."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_adapt.config.cluster import MAX_WANDB_NAME_LENGTH, WandbConfig
from lit_adapt.errors import UserError

logger = logging.getLogger(__name__)

_FINISH_TIMEOUT_SECONDS = 60  # by default W&B waits for the network forever, which would block a requeue


def _load_wandb_settings() -> Any:
    """Return W&B's own settings, from its settings files and environment variables."""
    try:
        import wandb
    except ImportError as error:
        raise UserError(
            "wandb.project is set, but wandb is not installed. Run `pip install wandb`."
        ) from error
    return wandb.setup().settings


def _get_mode(settings: WandbConfig) -> str:
    wandb_mode = _load_wandb_settings().mode
    return settings.mode or wandb_mode


def _is_online(settings: WandbConfig) -> bool:
    return _get_mode(settings) not in ("offline", "dryrun", "disabled")


def _lacks_login(settings: WandbConfig) -> bool:
    if not _is_online(settings):
        return False
    import wandb

    return not wandb.login(prompt=False, verify=False)


def _shorten_name(name: str) -> str:
    """Return `name` within W&B's length limit. Different names stay different."""
    if len(name) <= MAX_WANDB_NAME_LENGTH:
        return name
    suffix = "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name[: MAX_WANDB_NAME_LENGTH - len(suffix)] + suffix


def check_login(settings: WandbConfig) -> None:
    """Raise `UserError` if `settings` need a W&B login and there is none."""
    if settings.project and _lacks_login(settings):
        raise UserError(
            "wandb.project is set, but there is no login. Run `wandb login`, or set wandb.mode=offline."
        )


class WandbRun:
    """A run with files in `directory`. `run_options` are its `id`, `name`, `group`, `job_type`, `config`."""

    def __init__(self, settings: WandbConfig, directory: Path, **run_options: Any) -> None:
        self._wandb_logger: Any = None
        self._has_failed = False
        with self._suppress_errors():
            try:
                if _lacks_login(settings):
                    raise UserError("there is no login")
                self._start_run(settings, _get_mode(settings), directory, run_options)
            except Exception as error:
                if not _is_online(settings):
                    raise
                logger.warning("W&B is logging offline, to %s: %s", directory, error)
                self._start_run(settings, "offline", directory, run_options)

    def _start_run(
        self, settings: WandbConfig, mode: Any, directory: Path, run_options: dict[str, Any]
    ) -> None:
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        directory.mkdir(parents=True, exist_ok=True)
        group = settings.group or _load_wandb_settings().run_group or run_options["group"]
        run_options = run_options | {
            "group": _shorten_name(group),
            "name": _shorten_name(run_options["name"]),
        }
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            mode=mode,
            dir=directory,
            resume="allow",  # offline, it is recorded for `wandb sync`
            reinit="create_new",  # never joins a run that the user has open
            # Console output and the command line may quote the user's text and file names.
            settings=wandb.Settings(
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                quiet=True,
                finish_timeout=_FINISH_TIMEOUT_SECONDS,
            ),
            **run_options,
        )
        # W&B's step restarts with each offline segment, but the update count survives a requeue.
        run.define_metric("*", step_metric="trainer/global_step")
        self._wandb_logger = WandbLogger(experiment=run)

    @contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning("W&B failed, and metrics go to disk only: %s", error)
            self._has_failed = True

    def log_metrics(self, metrics: Mapping[str, float], update: int) -> None:
        with self._suppress_errors():
            self._wandb_logger.log_metrics(metrics, step=update)

    def log_table(self, name: str, header: list[str], rows: list[list]) -> None:
        with self._suppress_errors():
            self._wandb_logger.log_table(name, columns=header, data=rows)

    def finish(self, *, succeeded: bool) -> None:
        with self._suppress_errors():
            self._wandb_logger.experiment.finish(exit_code=0 if succeeded else 1)
