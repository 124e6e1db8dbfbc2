"""Few-shot samples, PET's losses, and the learners `zero_shot`, `pet` and `ipet`."""

import copy
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml

import lit_adapt
from lit_adapt import ClsFinetuneModule, PETDataModule, PETModule, PETStep, Prompt, StudentStep, UserError
from lit_adapt.config.loader import load_config
from lit_adapt.datasets.corpus_views import iterate_unlabelled_rows
from lit_adapt.methods.pet import stages as pet_stages
from lit_adapt.methods.pet.ensemble import Member
from lit_adapt.nn.batch import MicroBatch, pack_sequences
from lit_adapt.pipeline.graph import make_plan
from lit_adapt.pipeline.stage import StageContext
from lit_adapt.pipeline.unlabelled import read_sampled_rows
from tests.conftest import ROOT
from tests.support.factories import (
    TOPIC_WORDS,
    make_model,
    make_rows,
    make_texts,
    make_tokenizer,
    read_jsonl,
    write_jsonl,
)

VERBALIZER = {"food": "bread", "space": "moon", "sport": "goal"}


@pytest.fixture
def few_shot_overrides(base_overrides):
    return [
        *base_overrides,
        "task.dev=null",
        "task.shots=4",
        'steps.pet.patterns=["{mask} the {text}", "{text} of {mask}"]',
        f"steps.pet.verbalizer={json.dumps(VERBALIZER)}",
        "steps.pet.max_steps=2",
        "steps.pet.student.max_steps=2",
    ]


def plan_run(overrides):
    return make_plan(load_config(None, overrides), download=False)


def find_stages(overrides, kind):
    return [stage for stage in plan_run(overrides).stages if stage.kind == kind]


def get_stage_directory(results, name):
    return next(Path(stage["dir"]) for stage in results["stages"] if stage["name"] == name)


def test_a_run_with_pet_trains_on_every_label(few_shot_overrides):
    overrides = [*few_shot_overrides, "task.shots=null", "task.unlabelled=domain.txt", "arms=[base,pet]"]
    for extra_overrides in ([], ["arms=[base]", "task.dev_fraction=0"]):
        task = plan_run(overrides + extra_overrides).task
        assert (len(task.train), task.dev) == (90, None)
    for extra_overrides in (["arms=[base]"], ["task.test=null"], ["task.dev_fraction=0.2"]):
        assert plan_run(overrides + extra_overrides).task.dev
    with pytest.raises(UserError, match="dev_fraction=0 no rows"):
        plan_run([*overrides, "task.dev_fraction=0", "task.test=null"])


def test_shots_are_per_class_the_same_for_all_arms_and_different_per_seed(few_shot_overrides):
    overrides = [*few_shot_overrides, "arms=[base,tfidf,tapt+pet]", "seeds=[0,1]"]
    samples = {}
    for stage in plan_run(overrides).stages:
        if getattr(stage.arguments, "train", None):
            samples.setdefault(stage.name.split("seed-")[1][0], set()).add(stage.arguments.train.identity)
            assert Counter(stage.arguments.train.labels) == dict.fromkeys(TOPIC_WORDS, 4)
            assert getattr(stage.arguments, "dev", None) is None
    assert [len(identities) for identities in samples.values()] == [1, 1]
    assert samples["0"] != samples["1"]

    sample = plan_run(overrides).task.sample_few_shot(0)
    write_jsonl(Path("train.jsonl"), make_rows(90, 1)[::-1])
    assert plan_run(overrides).task.sample_few_shot(0).identity == sample.identity
    assert set(sample.texts) < set(plan_run([*overrides, "task.shots=5"]).task.sample_few_shot(0).texts)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.shots=31"], "has 30 different texts"),
        (["task.shots=30"], "needs unlabelled text"),
        (["task.shots=null"], "needs unlabelled text"),
        (["task.shots=0"], "needs labelled rows"),
        (["task.shots=0", "arms=[base]"], "needs labelled rows"),
        (
            ["task.shots=0", "arms=[ipet]", "steps.pet={search: avs, verbalizer: null}"],
            "search needs labelled rows",
        ),
        (["steps.pet.search=avs"], "would replace the verbalizer"),
        (["steps.pet.verbalizer.food=bread, soup"], "Write [bread, soup]"),
        (["steps.pet.verbalizer.sci.med=a"], "'sci.med'"),
        (["steps.pet.patterns={null: a}"], "is not a pattern"),
        (["task.test=null"], "Give task.test"),
        (["steps.pet.alpha=0.9999"], "weight of the masked-LM loss"),
        (["steps.pet.patterns=[{mask}]"], "in quotes"),
        (["steps.pet.verbalizer.space=goal"], "map to both"),
        (["steps.pet.verbalizer.Food=soup"], "Did you mean"),
        (["steps.pet.verbalizer=words.yaml"], "words.yaml"),
    ],
)
def test_invalid_settings_stop_the_run_before_any_stage(few_shot_overrides, run_cli, overrides, message):
    status, _, error = run_cli("train", *few_shot_overrides, "arms=[tapt+pet]", *overrides)
    assert (status, message in error) == (2, True), error
    assert not list(Path("runs/.cache").glob("stages/*/"))


def make_prompt_and_data_module(step_settings, **options):
    prompt = Prompt(make_tokenizer(), "{text} of{mask} the", VERBALIZER)
    labelled, unlabelled = (
        prompt.encode([[text] for text in make_texts(text_count, text_count)]) for text_count in (6, 40)
    )
    return prompt, PETDataModule(prompt, (labelled, [0, 2, 1] * 2), unlabelled, step_settings, **options)


def test_the_pattern_mask_and_special_tokens_are_never_masked_lm_targets():
    prompt, data_module = make_prompt_and_data_module(PETStep(mlm_ratio=3))
    for epoch in range(30):
        *masked_batches, labelled_batch = data_module.train[epoch, np.arange(6)]
        assert sum(len(micro_batch.tokens.lengths) for micro_batch in masked_batches) == 3 * len(
            labelled_batch.targets
        )
        for micro_batch in masked_batches:
            assert not set(micro_batch.targets.tolist()) & set(prompt.tokenizer.all_special_ids)
            mask_indices = micro_batch.tokens.start_indices + torch.tensor(micro_batch.tokens.lengths) - 3
            assert (micro_batch.tokens.input_ids[mask_indices] == prompt.tokenizer.mask_token_id).all()
    assert len(make_prompt_and_data_module(PETStep(alpha=0))[1].train[0, np.arange(6)]) == 1


@pytest.mark.parametrize("micro_batch_tokens", [20, 2048])
def test_the_gradient_is_that_of_the_weighted_sum_of_two_means(micro_batch_tokens):
    step_settings = PETStep(alpha=0.25, mlm_ratio=2, max_grad_norm=1e9)
    prompt, data_module = make_prompt_and_data_module(step_settings, micro_batch_tokens=micro_batch_tokens)
    model = make_model("roberta")
    reference = copy.deepcopy(model)
    recorded = {}

    class GradientRecorder(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, _):
            recorded["batch"] = batch

        def on_before_optimizer_step(self, *_):
            recorded["gradients"] = [weight.grad.clone() for weight in model.parameters()]

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", callbacks=[GradientRecorder()], **options)
    trainer.fit(PETModule(model, prompt, step_settings), data_module)

    def compute_mean_loss(is_auxiliary, word_ids):
        logits = []
        targets = []
        for micro_batch in recorded["batch"]:
            if (micro_batch.auxiliary_targets is not None) == is_auxiliary:
                tokens = micro_batch.tokens
                indices = micro_batch.auxiliary_indices if is_auxiliary else micro_batch.target_indices
                output = reference(tokens.pad(tokens.input_ids, 1), attention_mask=tokens.make_padding_mask())
                logits.append(tokens.unpad(output.logits)[indices][:, word_ids])
                targets.append(micro_batch.auxiliary_targets if is_auxiliary else micro_batch.targets)
        return F.cross_entropy(torch.cat(logits), torch.cat(targets))

    word_ids = prompt.tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in VERBALIZER.values()])
    (0.75 * compute_mean_loss(False, word_ids) + 0.25 * compute_mean_loss(True, slice(None))).backward()
    torch.testing.assert_close(recorded["gradients"], [weight.grad for weight in reference.parameters()])


def test_distillation_is_the_softened_divergence_times_the_temperature_squared():
    model = make_model("roberta", "class", initializer_range=0.5)
    token_ids = [[0, 7, 9, 2], [0, 8, 5, 2]]
    teacher_probabilities = (torch.tensor([[4.0, 0, -2], [0, 1, 3]]) / 2).softmax(dim=1)
    loss = ClsFinetuneModule(model, StudentStep()).compute_loss_sum(
        MicroBatch(pack_sequences(token_ids), teacher_probabilities, None)
    )
    student_probabilities = (model(torch.tensor(token_ids)).logits / 2).softmax(dim=1)
    torch.testing.assert_close(
        loss, 4 * (teacher_probabilities * (teacher_probabilities / student_probabilities).log()).sum()
    )


@pytest.mark.slow
def test_pet_learns_keeps_no_member_and_exports_a_plain_classifier(few_shot_overrides):
    training_overrides = [
        "steps.pet={max_steps: 140, lr: 2e-3}",
        "steps.pet.student={max_steps: 140, lr: 2e-3}",
    ]
    training_overrides.append("seeds=[1]")  # with some seeds, the tiny random model merges two labels
    test_row = read_jsonl("test.jsonl")[0]
    write_jsonl(Path("train.jsonl"), [*make_rows(90, 1), test_row])
    results = lit_adapt.train(
        None, [*few_shot_overrides, *training_overrides, "task.shots=10", "arms=[pet,base,tfidf]"]
    )
    assert results["arms"]["pet"]["mean"] > 0.85  # implies that soft labels and rows are aligned
    assert [stage["updates"] for stage in results["stages"] if "updates" in stage] == [140, 140, 140, 3]
    assert not list(get_stage_directory(results, "pet/seed-1 member 1").rglob("*.safetensors"))

    unlabelled = set(read_sampled_rows(get_stage_directory(results, "sample unlabelled")))
    task = plan_run([*few_shot_overrides, "task.shots=10"]).task
    assert unlabelled == set(task.train.texts) - set(task.sample_few_shot(1).texts) - {(test_row["text"],)}
    assert results["best"] is None
    assert "10 labelled rows per class" in (report := Path("run/report.md").read_text())
    assert "No dev labels" in report
    assert f"pet: {len(unlabelled)} unlabelled rows." in report
    shutil.rmtree("runs/.cache")
    classify = transformers.pipeline("text-classification", model="run/models/pet")
    rows = read_jsonl(results["arms"]["pet"]["predictions"][0])
    assert [prediction["label"] for prediction in classify([row["text"] for row in rows])] == [
        row["prediction"] for row in rows
    ]


def test_zero_shot_needs_no_training_file_and_shows_each_calibrated_pattern(few_shot_overrides, run_cli):
    overrides = [
        *few_shot_overrides,
        "task.train=null",
        "task.shots=0",
        "task.unlabelled=domain.txt",
        "task.metric=accuracy",
    ]
    results = lit_adapt.train(None, [*overrides, "arms=[zero_shot]", "seeds=[0,1]"])
    rows = read_jsonl("test.jsonl")
    texts = [text for (text,) in read_sampled_rows(get_stage_directory(results, "sample unlabelled"))]
    tokenizer = make_tokenizer()
    model = transformers.AutoModelForMaskedLM.from_pretrained("model")
    word_ids = tokenizer.convert_tokens_to_ids([f"Ġ{word}" for word in VERBALIZER.values()])
    pattern_scores = []
    for pattern in ("<mask> the {}", "{} of<mask>"):
        formatted_texts = [pattern.format(text) for text in texts + [row["text"] for row in rows]]
        inputs = tokenizer(formatted_texts, padding=True, return_tensors="pt")
        logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][:, word_ids].detach()
        pattern_scores.append(logits[len(texts) :] - logits[: len(texts)].mean(dim=0))
    targets = torch.tensor([list(VERBALIZER).index(row["label"]) for row in rows])
    reported_accuracies = [entry["accuracy"] for entry in results["stages"][-1]["patterns"]]
    assert reported_accuracies == pytest.approx(
        [float((scores.argmax(dim=1) == targets).float().mean()) for scores in pattern_scores]
    )
    assert "{text} of {mask}" in run_cli("report", "run")[1]
    actual = lit_adapt.load("run/models/zero_shot").predict_proba([row["text"] for row in rows])
    np.testing.assert_allclose(actual, (sum(pattern_scores) / 2).softmax(dim=1), atol=1e-5)


def test_ipet_grows_by_label_from_other_members_and_shares_pets_first_generation(few_shot_overrides):
    members = find_stages(
        [*few_shot_overrides, "arms=[ipet]", "steps.ipet={generations: 2, growth: 2, peer_share: 0.25}"],
        "member",
    )
    assert Counter(tuple(stage.arguments.quotas or ()) for stage in members) == {
        (): 2,
        (4, 4, 4): 2,
        (12, 12, 12): 2,
    }
    assert len({stage.arguments.seed for stage in members}) == 6
    for stage in members:
        assert stage.arguments.model.name == "model"  # never an earlier member
        for peer in stage.arguments.peers or ():
            assert peer.stage.arguments.pattern_stage.identity != stage.arguments.pattern_stage.identity
    first_generation_keys = {stage.key for stage in members if stage.arguments.peers is None}
    assert first_generation_keys == {
        stage.key for stage in find_stages([*few_shot_overrides, "arms=[pet]"], "member")
    }
    extra_pattern_override = 'steps.pet.patterns=["{mask} a {text}", "{mask} the {text}", "{text} of {mask}"]'
    assert first_generation_keys < {
        stage.key
        for stage in find_stages([*few_shot_overrides, "arms=[pet]", extra_pattern_override], "member")
    }


def test_ipet_starts_from_zero_labels_with_one_pattern_and_never_reads_them(few_shot_overrides):
    overrides = [
        *few_shot_overrides,
        "task.shots=0",
        "arms=[dapt+ipet]",
        'steps.pet.patterns=["{mask} {text}"]',
        "steps.ipet.generations=2",
        "steps.pet.verbalizer.food=a bread",
    ]
    results = lit_adapt.train(None, overrides)
    assert [stage["examples"] for stage in results["stages"] if "member" in stage["name"]] == [10, 50]
    rows = make_rows(90, 1)
    write_jsonl(
        Path("train.jsonl"), [row | {"label": rows[index - 1]["label"]} for index, row in enumerate(rows)]
    )
    assert not plan_run(overrides).list_unfinished_stages()


@pytest.mark.parametrize("method", ["avs", "petal"])
def test_a_searched_verbalizer_can_be_read_and_reused(few_shot_overrides, method):
    search_override = f"steps.pet={{search: {method}, words_per_label: 2, verbalizer: null}}"
    results = lit_adapt.train(None, [*few_shot_overrides, "arms=[pet]", search_override])
    actual = yaml.safe_load(Path("run/models/pet/verbalizer.yaml").read_text())
    assert {label: len(words) for label, words in actual.items()} == dict.fromkeys(TOPIC_WORDS, 2)
    assert Member.load(get_stage_directory(results, "pet/seed-0 member 1")).prompt["verbalizer"] == actual
    rerun_overrides = [
        *few_shot_overrides,
        "arms=[pet]",
        "steps.pet.verbalizer=run/models/pet/verbalizer.yaml",
    ]
    assert find_stages([*rerun_overrides, "run_dir=other"], "pattern")[0].arguments.verbalizer == actual
    with pytest.raises(UserError, match="would overwrite"):
        plan_run(rerun_overrides)


@pytest.mark.slow
def test_zero_shot_and_ipet_need_no_labelled_file(few_shot_overrides):
    task = "task={train: null, test: null, shots: null, unlabelled: domain.txt, labels: [food, space, sport]}"
    arms = ["arms=[zero_shot,ipet]", "steps.ipet.generations=1"]
    for arm in lit_adapt.train(None, [*few_shot_overrides, task, *arms])["arms"].values():
        predictor = lit_adapt.load(arm["model"])
        assert predictor.labels == list(VERBALIZER)
        assert predictor.predict_proba(["moon star"]).sum() == pytest.approx(1)


def test_numeric_labels_trigger_a_verbalizer_search(few_shot_overrides):
    for name in ("train.jsonl", "test.jsonl"):
        write_jsonl(
            Path(name), [row | {"label": list(VERBALIZER).index(row["label"])} for row in read_jsonl(name)]
        )
    assert len(find_stages([*few_shot_overrides, "steps.pet.verbalizer=null"], "verbalizer")) == 1
    with pytest.raises(UserError, match="0, 1, 2 are not words"):
        plan_run([*few_shot_overrides, "steps.pet.verbalizer=null", "arms=[zero_shot]"])


@pytest.mark.parametrize("source", [[], ["task.unlabelled=train.jsonl"]])
def test_pairs_keep_blank_and_shared_cells_but_no_evaluation_text(few_shot_overrides, source):
    train, test = (
        [
            row | {"target": ["", "atheism", "taxes"][index % 7 % 3]}
            for index, row in enumerate(read_jsonl(name))
        ]
        for name in ("train.jsonl", "test.jsonl")
    )
    overlapping_rows = [test[1] | {"target": "taxes"}, train[0] | {"target": test[2]["text"]}]
    write_jsonl(Path("train.jsonl"), train + overlapping_rows)
    write_jsonl(Path("test.jsonl"), test)
    (stage,) = find_stages(
        [*few_shot_overrides, *source, "task.text=[target,text]", "arms=[pet]"], "unlabelled"
    )
    rows = iterate_unlabelled_rows(stage.arguments.corpus, 2)
    assert list(rows) == [(row["target"], row["text"]) for row in train]


@pytest.mark.parametrize(("weighting", "mean"), [("uniform", [2, 1]), ("accuracy", [3, 0.5])])
def test_the_student_trains_on_the_softened_weighted_mean(
    few_shot_overrides, tmp_path, monkeypatch, weighting, mean
):
    (stage,) = find_stages([*few_shot_overrides, f"steps.pet.weighting={weighting}"], "distill")
    context = StageContext(tmp_path / "student")
    for output, accuracy, scores in zip(
        stage.arguments.members, (0.75, 0.25), ([4.0, 0], [0, 2.0]), strict=True
    ):
        context.get_path(output).mkdir()
        Member({}, accuracy, np.array([scores])).save(context.get_path(output))
    monkeypatch.setattr(pet_stages, "read_sampled_rows", lambda _: [("text",)])
    monkeypatch.setattr(
        pet_stages, "train_classifier", lambda _context, _arguments, examples: examples.targets
    )
    soft_labels = pet_stages.run_distillation(context, stage.arguments)
    np.testing.assert_allclose(soft_labels, (torch.tensor([mean]) / 2).softmax(dim=1), rtol=1e-6)


def test_members_have_distinct_seeds_and_quotas_within_the_unlabelled_count(few_shot_overrides):
    overrides = ["task.shots=20", "seeds=[0,1]", "arms=[ipet]", "steps.ipet={generations: 2, unlabelled: 10}"]
    members = [stage.arguments for stage in find_stages(few_shot_overrides + overrides, "member")]
    assert len({arguments.seed for arguments in members}) == 12
    assert {quota for arguments in members for quota in arguments.quotas or ()} == {10}
    assert members[0].settings.alpha == 1e-4  # the weight of the masked-LM loss, not of the label loss


def test_pairs_with_per_pattern_verbalizers_train_and_replan_from_saved_settings(few_shot_overrides):
    for name in ("train", "dev", "test"):
        rows = read_jsonl(f"{name}.jsonl")
        write_jsonl(
            Path(f"{name}.jsonl"),
            [row | {"summary": row["text"][:20], "label": f"{row['label']}.x"} for row in rows],
        )
    entry = {
        "pattern": "{text}{sep}{mask} {summary}",
        "verbalizer": {f"{label}.x": ["a " + word, word] for label, word in VERBALIZER.items()},
    }
    extra_overrides = [
        "task.dev=dev.jsonl",
        "task.text=[text,summary]",
        f"steps.pet.patterns={json.dumps([entry, '{mask} {summary}'])}",
    ]
    results = lit_adapt.train(
        None, [*few_shot_overrides, *extra_overrides, "steps.pet.verbalizer=null", "arms=[pet]"]
    )
    assert results["best"] == "pet"
    assert "30 dev labels also selected the checkpoints" in Path("run/report.md").read_text()
    assert {len(row) for row in read_sampled_rows(get_stage_directory(results, "sample unlabelled"))} == {2}
    assert not make_plan(load_config("run/config.yaml"), download=False).list_unfinished_stages()
    with pytest.raises(UserError, match="is plain text"):
        plan_run(
            [*few_shot_overrides, *extra_overrides, "steps.pet.verbalizer=null", "task.unlabelled=domain.txt"]
        )


@pytest.mark.slow
def test_member_scores_on_two_ranks_match_one_rank(few_shot_overrides):
    make_model("roberta").save_pretrained("model")  # without dropout
    overrides = [
        *few_shot_overrides,
        "arms=[pet]",
        'steps.pet={patterns: ["{mask} {text}"], lr: 1e-3, alpha: 0.3, batch_size: 11}',
    ]
    runs = (
        lit_adapt.train(
            None,
            [
                *overrides,
                "trainer.strategy=ddp",
                f"trainer.devices={device_count}",
                f"cache_dir=cache{device_count}",
            ],
        )
        for device_count in (1, 2)
    )
    single_rank_scores, two_rank_scores = (
        Member.load(get_stage_directory(results, "pet/seed-0 member 1")).scores for results in runs
    )
    np.testing.assert_allclose(single_rank_scores, two_rank_scores, atol=1e-4)


@pytest.mark.slow
def test_default_patterns_run_after_a_selection_in_a_debug_run(base_overrides):
    results = lit_adapt.train(
        None,
        [
            *base_overrides,
            "task.shots=8",
            "arms=[knn+pet,ipet,zero_shot]",
            "steps.knn.method=random",
            "debug=true",
        ],
    )
    assert [len(arm["scores"]) for arm in results["arms"].values()] == [1, 1, 1]


@pytest.mark.parametrize(("name", "count"), [("ag_news", 18), ("yahoo", 18), ("yelp", 12), ("mnli", 12)])
def test_the_papers_recipes_plan(project_directory, name, count):
    config = load_config(
        ROOT / "conf" / "paper" / f"pet_{name}.yaml",
        ["task.train=rows.jsonl", "task.test=test.jsonl", "model=model", "arms=[pet]"],
    )
    pet_settings = config.steps["pet"]
    labels = list(pet_settings.verbalizer or pet_settings.patterns[0]["verbalizer"])
    for file, seed in (("rows", 5), ("test", 6)):
        rows = [
            dict.fromkeys(config.task.text, text) | {"label": labels[index % len(labels)]}
            for index, text in enumerate(make_texts(300, seed))
        ]
        write_jsonl(Path(f"{file}.jsonl"), rows)
    stages = make_plan(replace(config, seeds=[0]), download=False).stages
    assert sum(stage.kind == "member" for stage in stages) == count
