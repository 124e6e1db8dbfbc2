"""The accuracy of the methods for entities and answers, on CrossNER, GENIA and COVID-QA.

    python benchmarks/span_transfer.py DATA_DIRECTORY runs/span_transfer [KEY=VALUE ...] [--only ai genia]

DATA_DIRECTORY has ner/{crossner_ai,crossner_science,conll2003}/{train,dev,test}.txt,
ner/genia_nested/{train,test}.jsonl, qa/{squad,covid_qa}/*.json and domains/{cs,biomed}.txt.gz.

On CrossNER, the first 100 dev sentences are the dev split, and the others are unlabelled text. Overrides
apply to every run. Each comparison needs a GPU, or many hours of CPU time. An interrupted run resumes.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import yaml

import lit_adapt

DEV_SENTENCE_COUNT = 100
DOMAIN_FILES = {"ai": "cs.txt.gz", "science": "biomed.txt.gz"}
DOMAIN_UPDATES = 1000
"""The same for `entity_dapt` and its control, `dapt`."""


def make_crossner_recipe(domain: str, data_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Return the recipe for CrossNER's `domain`, after writing its two dev files to `output_directory`."""
    directory = data_directory / "ner" / f"crossner_{domain}"
    sentences = (directory / "dev.txt").read_text(encoding="utf-8").strip().split("\n\n")
    dev_path = output_directory / f"{domain}-dev.txt"
    unlabelled_path = output_directory / f"{domain}-unlabelled.txt"
    dev_path.write_text("\n\n".join(sentences[:DEV_SENTENCE_COUNT]) + "\n", encoding="utf-8")
    unlabelled_path.write_text("\n\n".join(sentences[DEV_SENTENCE_COUNT:]) + "\n", encoding="utf-8")
    source = str(data_directory / "ner/conll2003/train.txt")
    return {
        "model": "google-bert/bert-base-cased",
        "task": {
            "type": "ner",
            "train": str(directory / "train.txt"),
            "dev": str(dev_path),
            "test": str(directory / "test.txt"),
            "unlabelled": str(unlabelled_path),
        },
        "domain": {"files": str(data_directory / "domains" / DOMAIN_FILES[domain])},
        "steps": {
            "multitask": {"files": source, "head": "tagger"},
            "source_reader": {"like": "multitask", "head": "reader"},
            "dapt": {"masking": "span", "max_steps": DOMAIN_UPDATES},
            "entity_dapt": {"max_steps": DOMAIN_UPDATES},
            **{f"tagger_{loss}": {"like": "finetune", "loss": loss} for loss in ("dice", "dsc")},
            **{f"mrc_{loss}": {"like": "mrc", "loss": loss} for loss in ("dice", "dsc")},
        },
        "arms": [
            *("base", "mrc", "tagger_dice", "tagger_dsc", "mrc_dice", "mrc_dsc"),
            *("multitask", "source_reader", "source_reader+mrc", "self_train", "multitask+self_train"),
            *("dapt", "entity_dapt", "entity_dapt+multitask+self_train"),
        ],
    }


def make_genia_recipe(data_directory: Path) -> dict[str, Any]:
    """Return the recipe that compares tagging with `mrc` on nested entities."""
    directory = data_directory / "ner/genia_nested"
    return {
        "model": "google-bert/bert-base-cased",
        "task": {
            "type": "ner",
            "train": str(directory / "train.jsonl"),
            "test": str(directory / "test.jsonl"),
        },
        "arms": ["base", "mrc"],
    }


def make_covid_recipe(data_directory: Path) -> dict[str, Any]:
    """Return the recipe that transfers a SQuAD reader to COVID-QA, without any of its answers."""
    directory = data_directory / "qa/covid_qa"
    return {
        "model": "distilbert/distilbert-base-cased-distilled-squad",
        "task": {
            "type": "qa",
            "shots": 0,
            "test": str(directory / "test.json"),
            "unlabelled": str(directory / "train.json"),
        },
        "steps": {
            # The model is already a SQuAD reader, so its source-only training is a single small update.
            "synnet": {
                "files": str(data_directory / "qa/squad/train.json"),
                "reader": {"max_steps": 1, "lr": 1e-7},
            },
            "control": {"like": "synnet", "use_synthetic": False},
        },
        "arms": ["zero_shot", "self_train", "control+zero_shot", "synnet+zero_shot"],
    }


def print_results(name: str, results: dict[str, Any]) -> None:
    """Print each arm's mean metrics, and the mean training time of its learner, if that is one stage."""
    stage_names = {stage["name"].partition("/")[0] for stage in results["stages"]}
    for arm, record in results["arms"].items():
        # An arm that does not end in a learner has an implicit `finetune`.
        finetune_name = "finetune" if arm == "base" else f"{arm}+finetune"
        stage_name = finetune_name if finetune_name in stage_names else arm
        seconds = [
            stage["train_seconds"]
            for stage in results["stages"]
            if stage["name"].partition("/")[0] == stage_name and "train_seconds" in stage
        ]
        scores = " ".join(
            f"{metric}={100 * mean_score:.1f}" for metric, mean_score in record["means"].items()
        )
        duration = f" train_seconds={statistics.fmean(seconds):.0f}" if seconds else ""
        print(f"RESULT {name} {arm}: {scores}{duration}", flush=True)


def main() -> None:
    comparisons = [*DOMAIN_FILES, "genia", "covid"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=comparisons, default=comparisons)
    args = parser.parse_args()

    data_directory = args.data_directory.resolve()
    output_directory = args.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        if name in DOMAIN_FILES:
            recipe = make_crossner_recipe(name, data_directory, output_directory)
        else:
            recipe = (
                make_genia_recipe(data_directory) if name == "genia" else make_covid_recipe(data_directory)
            )
        recipe |= {
            "seeds": [0, 1, 2],
            "run_dir": str(output_directory / name),
            "cache_dir": str(output_directory / "cache"),
        }
        recipe_path = output_directory / f"{name}.yaml"
        recipe_path.write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
        print_results(name, lit_adapt.train(recipe_path, args.overrides))


if __name__ == "__main__":
    main()
