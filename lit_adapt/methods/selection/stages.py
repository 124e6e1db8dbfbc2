"""The stages of data selection. Only the selectors that need torch import it."""

from pkgutil import resolve_name

import numpy as np

from lit_adapt.datasets.pool import Pool, write_pool
from lit_adapt.errors import UserError
from lit_adapt.formats.streams import read_lines
from lit_adapt.formats.writing import write_rows
from lit_adapt.methods.selection.plan import (
    RANKING_FILE,
    SELECTION_FILE,
    PoolArguments,
    SearchArguments,
    SelectArguments,
)
from lit_adapt.methods.selection.ranking import Ranking
from lit_adapt.pipeline.stage import StageContext, Summary
from lit_adapt.registry import get_selectors

_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_CHARACTERS = 200


def run_pool_creation(context: StageContext, arguments: PoolArguments) -> Summary:
    """Write the pool of `arguments.corpus`, and return the counts of its texts and duplicates."""
    return write_pool(arguments.corpus, context.directory, arguments.max_texts)


def run_search(context: StageContext, arguments: SearchArguments) -> Summary:
    """Write a ranking of the pool that is deep enough for several values of `k`.

    If the queries share so many neighbors that it has fewer than `min_row_count` rows, the depth increases.
    """
    queries = arguments.task_texts.get_distinct_texts()
    if not (pool := Pool(context.get_path(arguments.pool), queries)):
        raise UserError(
            "domain.files holds only the task's own texts, so there is nothing to select. Add other files."
        )
    rank_pool = resolve_name(get_selectors()[arguments.method].ranker)
    options = arguments.get_ranker_options(context)
    depth = arguments.depth
    ranking = rank_pool(queries, pool, depth, **options)
    previous_count = -1
    while previous_count < len(ranking.rows) < min(arguments.min_row_count, len(pool)) and depth < len(pool):
        previous_count = len(ranking.rows)
        depth *= 4
        ranking = rank_pool(queries, pool, depth, **options)
    if not len(ranking.rows):
        raise UserError(
            f"method={arguments.method} found no match: task.train and domain.files have no words in common. "
            "Check both settings."
        )
    np.savez(context.directory / RANKING_FILE, **ranking._asdict())
    return {"method": arguments.method, "queries": len(queries), "candidates": len(pool)}


def run_selection(context: StageContext, arguments: SelectArguments) -> Summary:
    """Write the selected prefix of the ranking as texts, in descending order of score."""
    with np.load(context.get_path(arguments.search) / RANKING_FILE) as arrays:
        ranking = Ranking(**arrays)
    pool = Pool(context.get_path(arguments.pool))
    if arguments.match:
        row_count = sum(1 for _ in read_lines(context.get_path(arguments.match)))
    else:
        row_count = arguments.budget or ranking.count_rows(arguments.k or 0)
    order = np.argsort(-ranking.scores[:row_count], kind="stable")
    rows = ranking.rows[order]
    entries = zip(
        pool.read_texts(rows), ranking.scores[order].tolist(), pool.get_locations(rows), strict=True
    )
    records = (
        {
            "text": text,
            "score": round(score, 6),
            "source": str(arguments.corpus.files[file_index].path),
            "line": line_number,
            # Unlike `source`, it stays valid when the file is renamed, which changes no stage key.
            "file": file_index,
        }
        for text, score, (file_index, line_number) in entries
    )
    write_rows(context.directory / SELECTION_FILE, records)
    examples = _sample_examples(pool, rows, ranking.queries[order], arguments.task_texts.get_distinct_texts())
    return {"selected": len(rows), "pool": len(pool), "examples": examples}


def _sample_examples(
    pool: Pool, rows: np.ndarray, query_indices: np.ndarray, queries: list[str]
) -> list[dict]:
    """Return a few of `queries`, each with the first few of the selected `rows` that it retrieved."""
    distinct_indices = np.unique(query_indices)
    stride = max(1, len(distinct_indices) // _EXAMPLE_COUNT)
    examples = []
    for query_index in distinct_indices[::stride][:_EXAMPLE_COUNT].tolist():
        query = queries[query_index][:_MAX_EXAMPLE_CHARACTERS] if query_index >= 0 else None
        texts = pool.read_texts(rows[query_indices == query_index][:_EXAMPLE_COUNT])
        examples.append({"query": query, "picks": [text[:_MAX_EXAMPLE_CHARACTERS] for text in texts]})
    return examples
