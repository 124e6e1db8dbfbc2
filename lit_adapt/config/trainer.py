"""The hardware settings."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from lit_adapt.config.steps import UNKEYED, keyed_unless, require, require_one_of, require_positive
from lit_adapt.errors import UserError

PRECISIONS = ("auto", "32-true", "32", "bf16-mixed", "16-mixed")


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The hardware (`trainer.*`)."""

    accelerator: str = field(default="auto", metadata=UNKEYED)
    """`auto` is CUDA if there is an NVIDIA GPU, else the CPU. A GPU that torch cannot use is an error. Or
    `cpu`, `gpu`, `cuda`, `mps`."""
    devices: int = field(default=1, metadata=UNKEYED)
    """Per node. A large stage trains on all of them with DDP, and small stages get one each."""
    num_nodes: int = field(default=1, metadata=UNKEYED)
    """Several need SLURM."""
    strategy: str = field(default="auto", metadata=UNKEYED)
    """`auto` uses DDP for [stages large enough to gain from it](clusters.md#several-gpus). `ddp` uses it for
    every training stage, as several nodes do."""
    parallel_stages: int | str = field(default="auto", metadata=UNKEYED)
    """How many independent stages [run at once](clusters.md#parallel-stages) on this machine. `auto` is what
    its cores, GPUs and memory allow, or 1 for a short run."""
    precision: str = "auto"
    """`auto` is `bf16-mixed` on GPUs that have it, `16-mixed` on older ones, and `32-true` elsewhere, except
    that [some CPUs train in bf16](performance.md#precision). It is part of stage keys."""
    callbacks_key: str | None = field(default=None, metadata=keyed_unless(None))
    """Set by `lit_adapt.train(callbacks=...)`. It is part of stage keys, as callbacks can change results."""
    micro_batch_tokens: int | None = field(default=None, metadata=UNKEYED)
    """Tokens per forward pass. The loss is the mean over the whole update, whatever this is. Default: what
    fits on a GPU (8,192 to predict), else 1,024."""
    num_workers: int | None = field(default=None, metadata=UNKEYED)
    """Processes that prepare batches. Default: 1 per rank with several GPUs, else 0."""
    compile: bool = field(default=False, metadata=UNKEYED)
    """Train the fast path's layers through `torch.compile`."""
    cuda_graphs: bool = field(default=False, metadata=UNKEYED)
    """Run each small update as one [CUDA graph](performance.md#on-a-gpu), on one GPU in bf16."""
    gradient_checkpointing: bool = field(default=False, metadata=UNKEYED)
    """Recompute activations in the backward pass: less memory for more time."""
    checkpoint_every: int | None = field(default=None, metadata=UNKEYED)
    """Updates between checkpoints."""
    checkpoint_minutes: float = field(default=15.0, metadata=UNKEYED)
    """Minutes between checkpoints, regardless of `checkpoint_every`."""
    logger: str | None = field(default=None, metadata=UNKEYED)
    """`tensorboard` or `csv`: also log each training stage's metrics to that subdirectory of `run_dir`."""

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    def __post_init__(self) -> None:
        require_one_of(self, "accelerator", "auto", "cpu", "gpu", "cuda", "mps")
        require_one_of(self, "precision", *PRECISIONS)
        require(self, "logger", self.logger in (None, "tensorboard", "csv"), "tensorboard or csv")
        if self.logger == "tensorboard" and not (find_spec("tensorboard") or find_spec("tensorboardX")):
            raise UserError("logger is tensorboard, which is not installed. Run `pip install tensorboard`.")
        require(self, "strategy", self.strategy in ("auto", "ddp"), "auto or ddp")
        if str(self.parallel_stages).isdecimal():  # the command line gives a string
            object.__setattr__(self, "parallel_stages", int(self.parallel_stages))
        is_count = type(self.parallel_stages) is int and self.parallel_stages >= 1
        require(self, "parallel_stages", is_count or self.parallel_stages == "auto", "auto or at least 1")
        require(self, "num_workers", (self.num_workers or 0) >= 0, "at least 0")
        require_positive(
            self, "devices", "num_nodes", "micro_batch_tokens", "checkpoint_every", "checkpoint_minutes"
        )
