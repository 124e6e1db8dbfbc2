"""The metrics file in a stage's directory. Reading it imports neither torch nor Lightning."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

METRICS_FILE = "metrics.jsonl"
WANDB_ID_FILE = "wandb-id"
_MAX_CURVE_POINTS = 50


def read_metrics(stage_directory: Path) -> list[dict[str, float]]:
    """Return the logged rows in `stage_directory`, each with its `update`."""
    rows = []
    with suppress(FileNotFoundError), (stage_directory / METRICS_FILE).open() as file:
        for line in file:
            with suppress(ValueError):  # the process was killed while writing this line
                rows.append(json.loads(line))
    return rows


def read_loss_curve(stage_directory: Path) -> list[list[float]]:
    """Return the finite `[update, train_loss]` points in `stage_directory`, averaged into at most 50."""
    rows = read_metrics(stage_directory)
    points = np.array([[row["update"], row["train_loss"]] for row in rows if "train_loss" in row]).reshape(
        -1, 2
    )
    points = points[np.isfinite(points).all(axis=1)]
    bins = np.array_split(points, min(len(points), _MAX_CURVE_POINTS)) if len(points) else []
    return [bin_points.mean(axis=0).round(4).tolist() for bin_points in bins]
