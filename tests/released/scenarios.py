"""The comparisons whose stage keys, losses and stored files are pinned.

The release trains each of `SCENARIOS` once. The tests then use the `config.yaml` that it saved, which
lists every setting, so a changed default affects only `RECIPE_ARGUMENTS`.
"""

SCHEDULE = {"max_steps": 4, "batch_size": 4, "lr": 0.02}
VAMPIRE = SCHEDULE | {"topics": 4, "batch_size": 8, "classifier": SCHEDULE}
SYNNET = SCHEDULE | {"reader": SCHEDULE, "tagger": SCHEDULE, "generator": SCHEDULE, "paragraphs": 3}
PET = SCHEDULE | {
    "patterns": ["{mask} : {text}", "{text} of {mask}"],
    "unlabelled": 12,
    "alpha": 0.1,
    "student": SCHEDULE,
}


def _make_task(directory="data", **settings):
    return {split: f"{directory}/{split}.jsonl" for split in ("train", "dev", "test")} | settings


def _make_steps(*names, **steps):
    return dict.fromkeys(names, SCHEDULE) | steps


SCENARIOS = {
    "classification": {
        "task": _make_task(),
        "domain": {"files": "data/domain.txt"},
        "arms": ["dapt+tapt", "frozen", "tfidf", "glove", "vampire", "zero_shot"],
        "steps": _make_steps(
            "dapt",
            "tapt",
            "finetune",
            frozen=SCHEDULE | {"dropout": 0},
            glove={"like": "word2vec", "vectors": "data/vectors.txt"},
            vampire=VAMPIRE,
        ),
    },
    "multilabel": {
        "task": _make_task(type="multilabel", label="topics", text=["text", "second_text"]),
        "arms": ["base"],
        "steps": _make_steps("finetune"),
    },
    "regression": {
        "task": _make_task(type="regression", label="score", dev=None),
        "arms": ["base"],
        "steps": _make_steps("finetune"),
    },
    "seq2seq": {
        "model": "models/t5",
        "task": _make_task(type="seq2seq", label="summary", prefix="some:", max_target_length=8),
        "arms": ["zero_shot", "tapt"],
        "steps": _make_steps("tapt", "finetune"),
    },
    "ner": {
        "task": _make_task("data/entities", type="ner"),
        "arms": ["base", "mrc"],
        "steps": _make_steps("finetune", "mrc"),
    },
    # Trained for long enough to predict entities. The loss tolerance would not hold for so many updates.
    "mrc": {
        "task": {"type": "ner", "train": "paper/ai/train.txt", "dev": "paper/ai/train.txt"},
        "arms": ["mrc"],
        "steps": {"mrc": SCHEDULE | {"max_steps": 60, "batch_size": 18, "lr": 0.03}},
    },
    "qa": {
        "task": _make_task("data/questions", type="qa"),
        "arms": ["base", "multitask+zero_shot"],
        "steps": _make_steps("finetune", multitask=SCHEDULE | {"files": "data/questions/source.jsonl"}),
    },
    "pet": {
        "task": _make_task(dev=None, shots=2, unlabelled="data/unlabelled.jsonl"),
        "arms": ["pet"],
        "steps": {"pet": PET},
    },
    "causal": {
        "model": "models/gpt2",
        "domain": {"files": "data/domain.txt"},
        "arms": ["dapt", "lora"],
        "steps": _make_steps(
            "dapt", lora={"like": "dapt", "lora_rank": 2, "packing": "blocks", "max_length": 16}
        ),
    },
    "next_sentence": {
        "model": "models/bert",
        "domain": {"files": "data/documents.txt"},
        "arms": ["dapt"],
        "steps": {"dapt": SCHEDULE | {"objective": "next_sentence", "masking": "word"}},
    },
    "controls": {
        "model": "FacebookAI/roberta-base",
        "seeds": [0, 1],
        "task": _make_task(unlabelled="data/unlabelled.jsonl", more_tests={"other": "data/other.csv"}),
        "domain": {"files": "data/documents.txt", "split_sentences": True, "exclude": "data/other.csv"},
        "arms": ["curated", "not_dapt", "transfer", "from+dapt", "wide"],
        "steps": _make_steps(
            "finetune",
            curated=SCHEDULE | {"snapshots": 1},
            dapt=SCHEDULE,
            not_dapt={"files": "data/domain.txt"},
            transfer=SCHEDULE | {"files": "data/unlabelled.jsonl", "per_seed": True},
            wide={"like": "dapt", "new_words": 2},
            **{"from": {"model": "models/bert"}},
        ),
    },
    "selection": {
        "task": _make_task(),
        "domain": {"files": "data/domain.txt", "pool": 40},
        "arms": ["knn", "random", "selected", "bm25", "embedding", "ngram"],
        "steps": _make_steps(
            "finetune",
            knn=SCHEDULE | {"k": 2},
            selected=SCHEDULE | {"budget": 10},
            bm25={"like": "knn", "method": "bm25"},
            embedding={"like": "knn", "method": "embedding", "encoder": "models/roberta"},
            ngram={"like": "knn", "method": "ngram"},
            vampire=VAMPIRE,
        ),
    },
    "ipet": {
        "task": _make_task(dev=None, shots=2),
        "arms": ["ipet", "searched"],
        "steps": {
            "pet": PET,
            "ipet": {"generations": 1, "growth": 2},
            "searched": {"like": "pet", "search": "petal", "words_per_label": 1},
        },
    },
    "synnet": {
        "task": _make_task("data/questions", type="qa"),
        "domain": {"files": "data/domain.txt"},
        "arms": ["synnet+zero_shot"],
        "steps": {
            "synnet": SYNNET | {"files": "data/questions/source.jsonl", "generator_model": "models/t5"}
        },
    },
    "word2vec": {
        "task": _make_task(),
        "domain": {"files": "data/domain.txt"},
        "arms": ["word2vec"],
        "steps": {"word2vec": {"dimensions": 4}},
    },
    "interrupted_finetune": {
        "task": _make_task(dev="data/mislabelled.jsonl"),
        "arms": ["base"],
        "steps": {
            "finetune": SCHEDULE | {"max_steps": 12, "batch_size": 12, "validate_every": 2, "patience": 4}
        },
    },
    "interrupted_dapt": {
        "domain": {"files": "data/domain.txt"},
        "arms": ["dapt"],
        "steps": {"dapt": SCHEDULE | {"max_steps": 8}},
    },
}

STORED_SCENARIOS = ("classification", "multilabel", "regression", "seq2seq", "ner", "mrc", "qa", "pet")
"""Their run directories and stages are archived. Together they export every kind of model."""

INTERRUPTED_SCENARIOS = ("interrupted_finetune", "interrupted_dapt")
"""They are archived with a checkpoint at `INTERRUPTED_UPDATE`."""
INTERRUPTED_UPDATE = 5

LOSS_SCENARIOS = (*(name for name in STORED_SCENARIOS if name != "mrc"), "causal", "next_sentence")
"""Together they train every LightningModule."""

DROPOUT_OVERRIDES = {
    "classification": ["model=models/roberta-dropout", "steps.frozen.dropout=0.3", "arms=[tapt,frozen]"],
    "seq2seq": ["model=models/t5-dropout", "arms=[base]"],
    "ner": ["model=models/roberta-dropout"],
    "pet": ["model=models/roberta-dropout"],
}
"""The arguments that enable dropout in a scenario."""

_TASK = ["task.train=data/train.jsonl", "task.test=data/test.jsonl"]
_TASK_AND_DOMAIN = [*_TASK, "domain.files=data/domain.txt"]
_PAPER_TASKS = (
    "ag",
    "amazon",
    "chemprot",
    "citation_intent",
    "hyperpartisan_news",
    "imdb",
    "rct-20k",
    "rct-sample",
    "sciie",
)

RECIPE_ARGUMENTS = {
    "quickstart": [],
    "knn_sweep": _TASK_AND_DOMAIN,
    "transfer_matrix": ["data_dir=paper"],
    "paper/pet": [*_TASK, "task.shots=2"],
    **{
        f"paper/{name}": _TASK_AND_DOMAIN
        for name in ("adaptation", "adaptation_large", "knn50", "knn150", "knn500")
    },
    **{f"paper/table{table}": ["data_dir=paper"] for table in (3, 5, "5_released", 6, 7, 8, 9)},
    **{f"paper/tasks/{task}": ["data_dir=paper"] for task in _PAPER_TASKS},
    **{
        f"paper/domains/{name}": ["data_dir=paper", "arms=[dapt,not_dapt]"]
        for name in ("biomed", "cs", "news", "reviews")
    },
    **{
        f"paper/{name}": [f"data_dir=paper/{name}", "task.train=train.jsonl", "task.test=test.jsonl"]
        for name in ("pet_ag_news", "pet_mnli", "pet_yahoo", "pet_yelp")
    },
}
"""The arguments that each recipe of the release needs."""
