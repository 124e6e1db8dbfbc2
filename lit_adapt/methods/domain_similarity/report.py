"""The matrices of `lit-adapt domains`, as terminal tables and heat maps."""

from pathlib import Path
from typing import TypedDict

import numpy as np

from lit_adapt.report.figures import draw_heat_map
from lit_adapt.report.formatting import Matrix
from lit_adapt.report.render import print_lines, print_table


class DomainResults(TypedDict):
    """The content of `domains.json`. Each matrix has one column per corpus."""

    format: int
    corpora: list[str]
    texts: list[int]
    top_words: int
    overlap: list[list[float | None]]
    jaccard: list[list[float | None]]
    ngram: list[list[float | None]]
    models: list[str]
    loss: list[list[float | None]]
    """One row per model."""
    run_dir: str


def print_domains(results: DomainResults) -> None:
    """Print the matrices of `results`, and the size of each corpus's sample."""
    for matrix in _build_matrices(results).values():
        print_table(matrix.to_table())
    sample_sizes = ", ".join(
        f"{name} {text_count:,}"
        for name, text_count in zip(results["corpora"], results["texts"], strict=True)
    )
    print_lines(
        [f"Texts sampled: {sample_sizes}.", f"domains.json and heat maps are in {results['run_dir']}"]
    )


def draw_heat_maps(results: DomainResults, output_directory: Path) -> None:
    """Write each matrix of `results` to `output_directory` as NAME.svg."""
    for name, matrix in _build_matrices(results).items():
        # A corpus compared with itself would dominate the color scale.
        draw_heat_map(matrix, output_directory / f"{name}.svg", shade_diagonal=name == "loss")


def _build_matrices(results: DomainResults) -> dict[str, Matrix]:
    corpora = results["corpora"]

    def build_percentages(title: str, fractions: list[list[float | None]]) -> Matrix:
        return Matrix(f"{title}, in %", corpora, corpora, 100 * np.array(fractions, float), ".1f")

    def build_losses(title: str, row_names: list[str], losses: list[list[float | None]]) -> Matrix:
        return Matrix(title, row_names, corpora, np.array(losses, float), ".2f")

    matrices = {
        "overlap": build_percentages(
            f"Overlap of the {results['top_words']:,} most frequent words", results["overlap"]
        ),
        "jaccard": build_percentages("Jaccard overlap of words in at least three texts", results["jaccard"]),
        "ngram": build_losses(
            "Loss of each row's trigram model, in nats per word", corpora, results["ngram"]
        ),
    }
    if results["models"]:
        matrices["loss"] = build_losses("Language-model loss, in nats", results["models"], results["loss"])
    return matrices
