"""A Hugging Face cache of tiny models, so that hub names resolve offline."""

import hashlib
import shutil

HUB_NAMES = {
    "roberta": [
        "FacebookAI/roberta-base",
        "FacebookAI/roberta-large",
        "distilbert/distilroberta-base",
        "answerdotai/ModernBERT-base",
        "sentence-transformers/all-MiniLM-L6-v2",
        *(f"allenai/{domain}_roberta_base" for domain in ("biomed", "cs", "news", "reviews")),
    ],
    "bert": ["google-bert/bert-base-cased"],
    "t5": ["google-t5/t5-small", "google/flan-t5-base"],
}
"""The names in the recipes and the documentation, by the family of the tiny model that replaces them."""


def write_hub_cache(cache_directory, models_directory):
    """Copy `models_directory/FAMILY` to `cache_directory`, once for each of that family's `HUB_NAMES`."""
    for family, names in HUB_NAMES.items():
        for name in names:
            repository = cache_directory / f"models--{name.replace('/', '--')}"
            revision = hashlib.sha1(name.encode()).hexdigest()
            shutil.copytree(models_directory / family, repository / "snapshots" / revision)
            (repository / "refs").mkdir()
            (repository / "refs" / "main").write_text(revision)


def use_hub_cache(cache_directory, monkeypatch):
    """Resolve hub names in `cache_directory`, in this process and its children."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache_directory))
