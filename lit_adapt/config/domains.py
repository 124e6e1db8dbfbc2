"""The settings of `lit-adapt domains`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

from lit_adapt.config.loader import Overrides, apply_values, parse_overrides
from lit_adapt.config.python_values import convert_to_builtin, replace_data_with_paths
from lit_adapt.config.schema import Config
from lit_adapt.config.steps import require_positive
from lit_adapt.config.trainer import TrainerConfig
from lit_adapt.errors import UserError


@dataclass(frozen=True, kw_only=True)
class DomainsConfig:
    """The models and sample sizes with which corpora are compared."""

    model: list[str] = field(default_factory=lambda: [Config.model])
    """The masked LMs to measure. With none, only vocabularies are compared."""
    text: list[str] = field(default_factory=lambda: ["text"])
    """The text columns of files that are not plain text."""
    sample_texts: int = 50_000
    """From each corpus, for its vocabulary."""
    loss_tokens: int = 16_384
    """About how many tokens of each corpus the loss is measured on."""
    run_dir: str = "runs/domains"
    cache_dir: str = Config.cache_dir
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def __post_init__(self) -> None:
        require_positive(self, "sample_texts", "loss_tokens")


def load_domains_config(arguments: Overrides) -> tuple[DomainsConfig, dict[str, list[str]]]:
    """Return the settings in `arguments`, and each corpus's paths or globs. Any other key names a corpus."""
    pairs = (
        [{key: value} for key, value in arguments.items()] if isinstance(arguments, Mapping) else arguments
    )
    settings = DomainsConfig()
    corpora: dict[str, Any] = {}
    for pair in pairs:
        name = next(iter(pair)) if isinstance(pair, dict) else pair.partition("=")[0].strip()
        values = parse_overrides(pair)
        if name.split(".")[0] in vars(settings):
            settings = apply_values(settings, convert_to_builtin(values), "")
            continue
        if name == "data_dir":
            raise UserError("domains takes no data_dir. Give each corpus its full path.")
        # A repeated name is reported below, as a corpus without files.
        corpora[name] = None if name in corpora else reduce(getitem, name.split("."), values)
    for name, source in corpora.items():
        if not (
            files := replace_data_with_paths(
                source, settings.cache_dir, name, next(iter(settings.text), "text")
            )
        ):
            raise UserError(f"Give {name} its files once, as {name}=FILE, '{name}=*.txt' or '{name}=[A,B]'.")
        corpora[name] = [str(file) for file in (files if isinstance(files, list) else [files])]
    if not corpora:
        raise UserError("There is nothing to compare. Name corpora, as in notes=notes.txt news='news/*.txt'.")
    return settings, corpora
