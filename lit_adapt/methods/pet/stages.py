"""Runs the stages of `zero_shot`, `pet` and `ipet`. `arguments.py` describes each one's inputs."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from lit_adapt.errors import UserError
from lit_adapt.methods.classification.stages import TrainingExamples, train_classifier
from lit_adapt.methods.pet.arguments import (
    VERBALIZER_FILE,
    DistillationArguments,
    MemberArguments,
    PatternArguments,
    VerbalizerSearchArguments,
    ZeroShotArguments,
)
from lit_adapt.methods.pet.data import PETDataModule
from lit_adapt.methods.pet.encoding import ClozeEncoder, ClozeStore
from lit_adapt.methods.pet.ensemble import Member, average_scores, sample_pseudo_labels
from lit_adapt.methods.pet.module import PETModule
from lit_adapt.methods.pet.patterns import make_verbalizer, parse_pattern, write_verbalizer
from lit_adapt.methods.pet.predictor import save_prompts
from lit_adapt.methods.pet.prompt import Prompt
from lit_adapt.methods.pet.verbalizer_search import SEARCH_METHODS, assign_words, find_candidate_words
from lit_adapt.nn.batch import pack_sequences
from lit_adapt.nn.forward import compute_vocabulary_logits
from lit_adapt.nn.hardware import Hardware, choose_hardware
from lit_adapt.nn.inference import run_in_batches
from lit_adapt.nn.pretrained import (
    load_masked_lm,
    load_tokenizer,
    resolve_max_length,
    save_model_and_tokenizer,
)
from lit_adapt.pipeline.stage import MODEL_DIRECTORY, Output, StageContext, Summary
from lit_adapt.pipeline.unlabelled import read_sampled_rows
from lit_adapt.predictors.layout import BACKBONE_DIRECTORY, write_metadata
from lit_adapt.training.trainer import fit, is_global_zero, map_and_all_gather


def run_verbalizer_search(context: StageContext, arguments: VerbalizerSearchArguments) -> Summary:
    """Search for label words, and write them as a YAML file that a user can edit."""
    labels = arguments.labels
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    tokenizer = load_tokenizer(model_directory)
    rows = read_sampled_rows(context.get_path(arguments.unlabelled))
    candidates = find_candidate_words(tokenizer, [f" {text}" for row in rows for text in row])
    if len(candidates) < len(labels):
        raise UserError(
            f"The unlabelled text has {len(candidates)} candidate words for {len(labels)} labels. "
            "Add text, or set a verbalizer."
        )
    model = load_masked_lm(model_directory).to(hardware.device)
    max_length = resolve_max_length(model_directory, arguments.max_length)
    log_probabilities = []
    for pattern in arguments.patterns:
        encoder = ClozeEncoder(tokenizer, parse_pattern(pattern, arguments.text_columns), max_length)
        store = encoder(arguments.train.texts)
        log_probabilities.append(_compute_mask_log_probabilities(model, store, list(candidates), hardware))
    torch.manual_seed(arguments.seed)
    targets = torch.tensor(arguments.train.get_label_ids(labels), device=hardware.device)
    compute_scores = SEARCH_METHODS[arguments.method]
    scores = compute_scores(torch.stack(log_probabilities).to(hardware.device), targets, len(labels))
    words = list(candidates.values())
    verbalizer = {
        label: [words[index] for index in word_indices]
        for label, word_indices in zip(labels, assign_words(scores, arguments.words_per_label), strict=True)
    }
    write_verbalizer(context.directory / VERBALIZER_FILE, verbalizer)
    return {"verbalizer": verbalizer}


def _compute_mask_log_probabilities(
    model: Any, store: ClozeStore, token_ids: list[int], hardware: Hardware
) -> Tensor:
    """Return the (examples, len(token_ids)) log-probabilities at the mask of each cloze in `store`."""

    def score_batch(indices: np.ndarray) -> Tensor:
        batch = pack_sequences([store[index] for index in indices], store.get_token_types(indices))
        mask_indices = batch.start_indices + torch.tensor(
            [store.clozes[index].mask_index for index in indices]
        )
        logits = compute_vocabulary_logits(model, batch.to(hardware.device), mask_indices.to(hardware.device))
        return logits.float().log_softmax(dim=-1)[:, token_ids]

    return run_in_batches(score_batch, store.lengths, hardware, "score")


def check_pattern(model_directory: Path, arguments: PatternArguments) -> None:
    """Raise a `UserError` unless the model is a masked LM that can encode the pattern and its words."""
    load_masked_lm(model_directory)
    # A searched verbalizer does not exist yet.
    verbalizer = {"label": ["a"]} if isinstance(arguments.verbalizer, Output) else arguments.verbalizer
    prompt = Prompt(
        load_tokenizer(model_directory),
        arguments.pattern,
        verbalizer,
        columns=arguments.text_columns,
        max_length=resolve_max_length(model_directory, arguments.max_length),
    )
    prompt.encode([["a"] * len(arguments.text_columns)])


def run_pattern_scoring(context: StageContext, arguments: PatternArguments) -> Summary:
    """Save the pattern's calibrated zero-shot scores as a `Member`."""
    labels = arguments.labels
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    source = arguments.verbalizer
    prompt_arguments: dict[str, Any] = {
        "pattern": arguments.pattern,
        "verbalizer": make_verbalizer(
            context.get_path(source) if isinstance(source, Output) else source, labels
        ),
        "columns": arguments.text_columns,
        "max_length": resolve_max_length(model_directory, arguments.max_length),
    }
    prompt = Prompt(load_tokenizer(model_directory), **prompt_arguments)
    model = load_masked_lm(model_directory).to(hardware.device)
    rows = read_sampled_rows(context.get_path(arguments.unlabelled))[: arguments.max_rows]
    scores = prompt.predict_scores(model, prompt.encode(rows), hardware, "score")
    offsets = scores.mean(axis=0) if arguments.calibrate and rows else np.zeros(len(labels), np.float32)
    accuracy = None
    if train := arguments.train:
        train_scores = prompt.predict_scores(model, prompt.encode(train.texts), hardware, "score")
        accuracy = float(np.mean((train_scores - offsets).argmax(axis=1) == train.get_label_ids(labels)))
    member = Member(prompt_arguments | {"offsets": offsets.tolist()}, accuracy or 0.0, scores - offsets)
    member.save(context.directory)
    return {"accuracy_on_train": accuracy}


def run_zero_shot_export(context: StageContext, arguments: ZeroShotArguments) -> Summary:
    """Save the masked LM and its calibrated prompts for `ZeroShotPredictor`."""
    model_directory = context.get_path(arguments.model)
    output_directory = context.directory / MODEL_DIRECTORY
    save_model_and_tokenizer(
        load_masked_lm(model_directory),
        load_tokenizer(model_directory),
        output_directory / BACKBONE_DIRECTORY,
    )
    save_prompts(output_directory, [member.prompt for member in _load_members(context, arguments.members)])
    write_metadata(output_directory, "zero_shot", arguments.text_columns)
    return {}


def run_member_training(context: StageContext, arguments: MemberArguments) -> Summary:
    """Train one member, and save its scores for the unlabelled rows."""
    torch.manual_seed(arguments.seed)
    model_directory = context.get_path(arguments.model)
    hardware = choose_hardware(arguments.trainer)
    zero_shot_member = Member.load(context.get_path(arguments.pattern_stage))
    prompt = Prompt(load_tokenizer(model_directory), **zero_shot_member.prompt)
    unlabelled_rows = read_sampled_rows(context.get_path(arguments.unlabelled))
    train_rows = list(arguments.train.texts)
    label_ids = arguments.train.get_label_ids(prompt.labels)
    if arguments.peers and arguments.weighting and arguments.quotas:
        row_indices, pseudo_label_ids = sample_pseudo_labels(
            average_scores(_load_members(context, arguments.peers), arguments.weighting),
            arguments.quotas,
            np.random.default_rng(arguments.seed),
            top_confidence_only=bool(arguments.top_confidence_only),
        )
        train_rows += [unlabelled_rows[index] for index in row_indices]
        label_ids += pseudo_label_ids.tolist()
    module = PETModule(load_masked_lm(model_directory), prompt, arguments.settings)
    unlabelled_store = prompt.encode(unlabelled_rows)
    data_module = PETDataModule(
        prompt,
        (prompt.encode(train_rows), label_ids),
        unlabelled_store,
        arguments.settings,
        seed=arguments.seed,
        micro_batch_tokens=hardware.micro_batch_tokens,
    )
    summary = fit(
        module,
        data_module,
        hardware,
        checkpoint_directory=context.directory,
        metrics_logger=context.metrics_logger,
    )
    model = module.model.eval().to(hardware.device)
    progress_title = "label" if is_global_zero() else None
    scores = map_and_all_gather(
        lambda shard: prompt.predict_scores(
            model, unlabelled_store.select_rows(shard), hardware, progress_title
        ),
        len(unlabelled_rows),
    )
    if is_global_zero():
        zero_shot_member._replace(scores=scores).save(context.directory)
    return summary | {
        "examples": len(train_rows),
        "truncated": {"unlabelled": unlabelled_store.num_truncated},
    }


def run_distillation(context: StageContext, arguments: DistillationArguments) -> Summary:
    """Train and save the student, on the softened mean of the members' scores."""
    scores = average_scores(_load_members(context, arguments.members), arguments.weighting)
    soft_labels = softmax(scores / arguments.settings.temperature, axis=1)
    rows = read_sampled_rows(context.get_path(arguments.unlabelled))
    summary = train_classifier(
        context, arguments, TrainingExamples("unlabelled", "classification", rows, soft_labels)
    )
    if arguments.searched_verbalizer and is_global_zero():
        shutil.copyfile(
            context.get_path(arguments.searched_verbalizer),
            context.directory / MODEL_DIRECTORY / VERBALIZER_FILE,
        )
    return summary


def _load_members(context: StageContext, outputs: list[Output]) -> list[Member]:
    return [Member.load(context.get_path(output)) for output in outputs]
