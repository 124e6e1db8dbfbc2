"""`lit-adapt select`: runs the `knn` step's selection without labels or training, and writes the texts."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from lit_adapt.config.loader import Overrides, Recipe, list_setting_keys, make_config, read_layers
from lit_adapt.config.schema import Config
from lit_adapt.config.sources import merge_settings
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.errors import TrainingError, UserError, format_suggestion
from lit_adapt.formats.files import require_path
from lit_adapt.formats.streams import read_lines
from lit_adapt.formats.writing import check_output, write_rows
from lit_adapt.launch.local import prepare_plan, reuse_workers, run_plan
from lit_adapt.methods.selection.plan import SELECTION_FILE, SelectArguments, plan_select_stage
from lit_adapt.pipeline.debugging import shrink_config
from lit_adapt.pipeline.graph import Plan, make_planner, resolve_directory
from lit_adapt.pipeline.input_paths import list_input_files, resolve_input_files
from lit_adapt.pipeline.inputs import Inputs
from lit_adapt.pipeline.stage import sort_topologically
from lit_adapt.pipeline.store import Store
from lit_adapt.storage.output_file import check_replaceable, replace_output_file

_SELECT_KEYS = {"k": "k", "budget": "budget", "method": "method", "encoder": "encoder", "model": "encoder"}
"""The top-level keys of `select`, and the settings of the `knn` step that they set."""


class _UnlabelledInputs(Inputs):
    """Every text of `task.train` is a query. No label is read, and no dev split is held out."""

    task = None

    @cached_property
    def training_texts(self) -> list[str]:
        return self._read_texts(self.config.task.train, "task.train")

    @cached_property
    def evaluation_texts(self) -> list[str]:
        task = self.config.task
        files = {"task.dev": task.dev, "task.test": task.test}
        files |= {f"task.more_tests.{name}": file for name, file in task.more_tests.items()}
        return [text for setting, file in files.items() for text in self._read_texts(file, setting)]

    def _read_texts(self, file: str | None, setting: str) -> list[str]:
        if not file:
            return []
        path = require_path(file, setting)
        if not (texts := list(read_texts(path, self.config.task.text, "task.text="))):
            raise UserError(f"{path} is empty. Specify a file with at least one text.")
        return texts


def load_selection_config(recipe: Recipe | None, overrides: Overrides | None) -> tuple[Config, str]:
    """Return the settings and the output path of `select`, which takes `knn`'s settings as top-level keys."""
    output_path = "selected.jsonl"
    layers = []
    for layer in read_layers(recipe, overrides):
        if unknown_keys := [key for key in layer if key not in (*_SELECT_KEYS, "out", *vars(Config()))]:
            valid_keys = [*_SELECT_KEYS, "out", *list_setting_keys(Config())]
            suggestion = format_suggestion(unknown_keys[0], valid_keys)
            raise UserError(f"Unknown setting {unknown_keys[0]}. {suggestion}")
        output_path = layer.pop("out", None) or output_path
        if layer.get("encoder"):
            layer.setdefault("method", "embedding")
        knn_settings = {_SELECT_KEYS[key]: layer.pop(key) for key in _SELECT_KEYS if key in layer}
        layers.append(merge_settings(layer, {"steps": {"knn": knn_settings}}))
    return make_config(*layers), str(output_path)


def plan_selection(config: Config, output_path: Path) -> Plan:
    """Return a plan whose last stage holds the `knn` step's selection. `output_path` must not be an input."""
    if not (config.task.train and config.domain.files):
        raise UserError(
            "Selection needs the task's texts and a pool. Set task.train=FILE domain.files=FILES."
        )
    config = resolve_input_files(config, refresh=True)
    check_output(output_path, list_input_files(config))
    config = shrink_config(config) if config.debug else config
    # VAMPIRE is too small to benefit from several devices. The search uses every visible GPU regardless.
    config = replace(config, trainer=replace(config.trainer, devices=1, num_nodes=1))
    planner = make_planner(config, _UnlabelledInputs, download=True)
    return Plan(
        config=config,
        task=None,
        corpora={},
        arms={},
        branches=[],
        stages=sort_topologically([plan_select_stage(planner, "knn")]),
        store=Store(resolve_directory(config.cache_dir, "cache_dir")),
        run_dir=resolve_directory(config.run_dir or "runs/select", "run_dir"),
    )


def write_selection(plan: Plan, output_path: Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Run `plan`, write the selected texts to `output_path`, and return counts, examples and topics.

    Without `overwrite`, `output_path` may exist only as an unedited earlier output.
    """
    check_replaceable(output_path, overwrite=overwrite)
    with reuse_workers():
        prepare_plan(plan)
        results = run_plan(plan)
    if error := next((result.error for result in results.values() if result.error), None):
        raise TrainingError(f"Nothing was selected. {error}")
    summaries = {stage.kind: results[stage.key].summary or {} for stage in plan.stages}
    select_stage = plan.stages[-1]
    corpus = cast(SelectArguments, select_stage.arguments).corpus
    counts_by_source = {str(file.path): 0 for file in corpus.files}

    def read_selected_rows() -> Iterator[dict[str, Any]]:
        for row in map(json.loads, read_lines(plan.store.get_directory(select_stage) / SELECTION_FILE)):
            row["source"] = str(corpus.files[row.pop("file")].path)
            counts_by_source[row["source"]] += 1
            yield row

    with replace_output_file(output_path, overwrite=overwrite) as staged_path:
        write_rows(staged_path, read_selected_rows())
    return {
        "out": str(output_path),
        **summaries["search"],
        "selected": summaries["select"]["selected"],
        "duplicates": summaries["pool"]["duplicates"],
        "evaluation_texts_removed": corpus.contaminated_text_count,
        "sources": dict(sorted(counts_by_source.items(), key=lambda source_and_count: -source_and_count[1])),
        "examples": summaries["select"]["examples"],
        "topics": summaries.get("vampire", {}).get("topics", []),
    }
