"""Plans the fine-tuning and the zero-shot use of an encoder-decoder."""

from dataclasses import dataclass

from lit_adapt.methods.seq2seq.config import Seq2SeqStep, ZeroShotSeq2SeqStep
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.learners import (
    SupervisedArguments,
    add_evaluation_stages,
    add_supervised_stage,
    get_supervised_fields,
)
from lit_adapt.pipeline.stage import ModelSource, Stage, StageArguments
from lit_adapt.registry import Method, StepDefinition

_STAGES = "lit_adapt.methods.seq2seq.stages"


@dataclass(frozen=True)
class GenerationSettings:
    """The values of `task.prefix`, `task.max_target_length` and `task.beams`."""

    prefix: str
    max_target_length: int
    beams: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Seq2SeqArguments(SupervisedArguments):
    """Fine-tunes `model` to generate the targets of the labelled rows."""

    kind = "seq2seq"
    runner = f"{_STAGES}:run_finetuning"
    checker = f"{_STAGES}:check_arguments"

    model: ModelSource
    settings: Seq2SeqStep
    generation: GenerationSettings


@dataclass(frozen=True, kw_only=True, eq=False)
class ZeroShotArguments(StageArguments):
    """Exports `model` as the task's predictor, with no training."""

    kind = "untuned"
    runner = f"{_STAGES}:run_zero_shot_export"
    checker = f"{_STAGES}:check_arguments"

    model: ModelSource
    settings: ZeroShotSeq2SeqStep
    generation: GenerationSettings
    text_columns: list[str]


def plan_finetuning(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by fine-tuning with the settings of `step`."""
    arguments = Seq2SeqArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        generation=_get_generation_settings(planner),
        **get_supervised_fields(planner, chain, step),
    )
    return add_supervised_stage(planner, chain, step, arguments)


def plan_zero_shot(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` ended by the export and the evaluation of its current model."""
    arguments = ZeroShotArguments(
        model=planner.get_model(chain),
        settings=planner.config.steps[step],
        generation=_get_generation_settings(planner),
        text_columns=planner.config.task.text,
    )
    return add_evaluation_stages(planner, chain, Stage(chain.name, step, arguments, "no training"), "gpu")


def _get_generation_settings(planner: Planner) -> GenerationSettings:
    task = planner.config.task
    return GenerationSettings(task.prefix, task.max_target_length, task.beams)


METHOD = Method(
    steps_by_task_type={
        "seq2seq": {
            "finetune": StepDefinition(
                Seq2SeqStep(),
                plan_finetuning,
                description="fine-tuning to generate the labelled rows' targets",
            ),
            "zero_shot": StepDefinition(
                ZeroShotSeq2SeqStep(),
                plan_zero_shot,
                description="generation with no training on the labelled rows",
            ),
        }
    },
    predictors={"seq2seq": "lit_adapt.methods.seq2seq.predictor:Seq2SeqPredictor"},
)
