"""The stage that samples unlabelled rows for a teacher to label."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lit_adapt.config.steps import keyed_as
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.corpus_views import iterate_unlabelled_rows
from lit_adapt.datasets.fingerprints import compute_fingerprint, sample_bottom_k
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.files import read_versioned_json, write_json
from lit_adapt.pipeline.stage import StageArguments, StageContext, Summary, TextSource

_FORMAT = 1
_ROWS_FILE = "rows.json"


@dataclass(frozen=True, kw_only=True, eq=False)
class SampleArguments(StageArguments):
    """Samples up to `max_rows` distinct rows of `corpus`, in random order, excluding those in `labelled`."""

    kind = "unlabelled"
    runner = "lit_adapt.pipeline.unlabelled:run_sampling"

    corpus: Corpus
    column_count: int = field(metadata=keyed_as("width"))
    max_rows: int = field(metadata=keyed_as("count"))
    labelled: Split | None

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.corpus]


def run_sampling(context: StageContext, arguments: SampleArguments) -> Summary:
    """Write the sample that `arguments` describes."""
    labelled_rows = arguments.labelled.texts if arguments.labelled else ()
    excluded_fingerprints = {compute_fingerprint(" ".join(row)) for row in labelled_rows}
    candidates = iterate_unlabelled_rows(arguments.corpus, arguments.column_count)
    hashed_rows = (
        (row_hash, row)
        for row in candidates
        if (row_hash := compute_fingerprint(" ".join(row))) not in excluded_fingerprints
    )
    if not (rows := sample_bottom_k(hashed_rows, arguments.max_rows)):
        raise UserError(
            "No unlabelled row is left after removing the labelled and evaluation rows. "
            "Set task.unlabelled to other text."
        )
    write_json(context.directory / _ROWS_FILE, {"format": _FORMAT, "rows": rows})
    return {"unlabelled": len(rows)}


def read_sampled_rows(stage_directory: Path | None) -> list[tuple[str, ...]]:
    """Return the rows that `run_sampling` wrote to `stage_directory`, or no rows for None."""
    if stage_directory is None:
        return []
    return [tuple(row) for row in read_versioned_json(stage_directory / _ROWS_FILE, _FORMAT)["rows"]]
