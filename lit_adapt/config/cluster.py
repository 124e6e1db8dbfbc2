"""The SLURM and Weights & Biases settings."""

import re
from dataclasses import dataclass, field

from lit_adapt.config.steps import require, require_positive

MAX_WANDB_NAME_LENGTH = 128


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    """The resources that `submit` requests (`slurm.*`). It usually comes from a site file."""

    partition: str | None = None
    """Jobs ask for GPUs unless `trainer.accelerator` is `cpu`, or is `auto` and the partition has none."""
    cpu_partition: str | None = None
    """For jobs that need no GPU. Default: `partition`."""
    account: str | None = None
    """The account to charge."""
    time: str = "04:00:00"
    """Each job's limit, as sbatch takes it. A longer stage saves and requeues."""
    warning_seconds: int = 300
    """How long before the limit a job saves. Allow for an update, a validation and a save."""
    memory: str | None = None
    """Per node, such as `64G`. Default: the cluster's, or more if concurrent stages need it."""
    cpus_per_task: int | None = None
    """Default: with a GPU, 2 per [concurrent stage](clusters.md#jobs), at least 4. Else the cluster's."""
    gpu_type: str | None = None
    """Such as `a100`. A job has one GPU, or `trainer.devices` for DDP."""
    setup: list[str] = field(default_factory=list)
    """Shell lines that each job runs first."""
    options: list[str] = field(default_factory=list)
    """More arguments for sbatch, such as `[--qos=long]`. CPU jobs do not get those that
    [select GPU nodes](clusters.md#sbatch-options)."""
    cpu_options: list[str] = field(default_factory=list)
    """More arguments for jobs that need no GPU, after `options`."""
    one_job: bool = False
    """Run all stages in one allocation, which suits short stages and long queues."""

    def __post_init__(self) -> None:
        require_positive(self, "warning_seconds", "cpus_per_task")
        reserved_options = (
            "--job-name",
            "--comment",
            "--dependency",
            "--signal",
            "--output",
            "--no-requeue",
            "--array",
        )
        for name in ("options", "cpu_options"):
            options = getattr(self, name)
            require(self, name, all(option.startswith("--") for option in options), "like --name=value")
            require(
                self,
                name,
                not any(option.startswith(reserved_options) for option in options),
                f"without {', '.join(reserved_options)}",
            )
        seconds = self.time_seconds
        # SLURM may warn up to a minute early.
        is_long_enough = seconds == 0 or seconds > self.warning_seconds + 60
        require(
            self,
            "time",
            is_long_enough,
            f"over a minute more than slurm.warning_seconds ({self.warning_seconds})",
        )

    @property
    def time_seconds(self) -> int:
        """`time` in seconds. 0 means no limit."""
        match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", self.time)
        require(self, "time", match is not None, "as sbatch takes it, such as 04:00:00 or 2-00:00:00")
        days, clock = match.groups() if match else ("", "")
        components = [int(component) for component in clock.split(":")]
        unit_seconds = (3600, 60, 1) if days or len(components) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(
            component * unit for component, unit in zip(components, unit_seconds, strict=False)
        )


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    """Weights & Biases (`wandb.*`), which is used when a project is named."""

    project: str | None = None
    """Turns logging on."""
    entity: str | None = None
    """The team or user. Default: your W&B default entity."""
    group: str | None = None
    """At most 128 characters. Default: W&B's own setting, or the name of `run_dir`."""
    mode: str | None = None
    """`online` or `offline`. Default: W&B's own setting, from `WANDB_MODE` or `wandb offline`."""

    def __post_init__(self) -> None:
        require(self, "mode", self.mode in (None, "online", "offline"), "online or offline")
        require(
            self,
            "project",
            not re.search(r"[/\\#?%:]", self.project or ""),
            "a name without / \\ # ? % or : (a team goes in wandb.entity)",
        )
        for name in ("project", "group"):
            is_short = len(getattr(self, name) or "") <= MAX_WANDB_NAME_LENGTH
            require(self, name, is_short, f"at most {MAX_WANDB_NAME_LENGTH} characters")
