"""Arms, which are steps joined by `+`: parsing them, and planning their chains."""

from collections.abc import Sequence
from dataclasses import replace

from lit_adapt.config.loader import get_builtin_name
from lit_adapt.config.schema import Config
from lit_adapt.errors import UserError, format_suggestion
from lit_adapt.pipeline.chain import Chain, Planner, read_model_config
from lit_adapt.registry import get_steps

_LM_ARCHITECTURE_SUFFIXES = (
    "ForMaskedLM",
    "ForPreTraining",
    "ForCausalLM",
    "LMHeadModel",
    "ForConditionalGeneration",
)


def get_default_arms(config: Config) -> list[str]:
    """Return the arms that suit the data in `config`, for a run that names none."""
    if config.task.labels and not config.task.train and not config.task.unlabelled:
        return ["zero_shot"]
    if config.task.shots is not None or (config.task.labels and not config.task.train):
        if config.task.type == "ner" and config.task.shots:
            return ["base", "mrc"]
        if config.task.type != "classification":
            return ["zero_shot"]
        return ["base", "pet"] if config.task.shots else ["zero_shot", "ipet"]
    arms = (["base", "tapt"] if config.task.train else []) + (["dapt"] if config.domain.files else [])
    if not arms:
        raise UserError(
            "There is nothing to train on. Set task.train=FILE, domain.files=FILES or both, "
            "or run the recipe `quickstart`."
        )
    return arms


def resolve_optional_steps(planner: Planner) -> list[str]:
    """Return the planner's arms with each step that is marked by `?` either kept or omitted.

    It is omitted if the run lacks its data, if it does not support `task.type`, or if the chain's model
    lacks the language-model head that it needs. Arms that become equal are merged.
    """
    arms = (_resolve_arm(planner, arm) if "?" in arm else arm for arm in planner.config.arms)
    return list(dict.fromkeys(arms))


def _resolve_arm(planner: Planner, arm: str) -> str:
    """Return `arm` without its `?` markers, and without the optional steps that are not applicable."""
    retained_steps: list[str] = []
    for name in map(str.strip, arm.split("+")):
        step = name.removesuffix("?")
        if step == name or _is_applicable(planner, step, retained_steps):
            retained_steps.append(step)
    return "+".join(retained_steps) or "base"


def _is_applicable(planner: Planner, step: str, previous_steps: list[str]) -> bool:
    """Return whether the optional `step` can run after `previous_steps`."""
    config = planner.config
    if step not in config.steps:
        return True  # so that `parse_arm` reports it
    definition = get_steps(config.task.type)[get_builtin_name(step, config.steps)]
    if not definition.is_applicable(config, step):
        return False
    settings = config.steps[step]
    if settings.task_types and config.task.type not in settings.task_types:
        return False
    return not settings.needs_lm_head or _has_lm_head(planner, previous_steps)


def _has_lm_head(planner: Planner, steps: list[str]) -> bool:
    """Return whether the model after `steps` has a language-model head. An unknown model counts as one."""
    config = planner.config
    steps = [step for step in steps if step in config.steps]
    if any(config.steps[step].removes_lm_head for step in steps):
        return False
    # A step that creates no model, such as `from`, can replace the base model, and reads no data.
    source_steps = [step for step in steps[:1] if not config.steps[step].creates_model]
    chain = extend_chain(planner, Chain(config.seeds[0], config.model), source_steps)
    architectures = read_model_config(planner, chain).get("architectures")
    return not architectures or any(name.endswith(_LM_ARCHITECTURE_SUFFIXES) for name in architectures)


def parse_arm(arm: str, config: Config) -> list[str]:
    """Return the names of the steps in `arm`. If `config` has a task, the last is a learner."""
    names = [name.strip() for name in arm.split("+")]
    names = names[1:] if names[0] == "base" else names
    for index in range(len(names)):
        _check_step(arm, names, index, config)
    has_learner = bool(names) and config.steps[names[-1]].is_learner
    if config.task.is_configured:
        return names if has_learner else [*names, "finetune"]
    if has_learner or not any(config.steps[name].creates_model for name in names):
        raise UserError(f"Arm {arm} needs labelled rows. Set task.train=FILE, or remove the arm.")
    return names


def _check_step(arm: str, names: list[str], index: int, config: Config) -> None:
    """Raise a `UserError` if `names[index]` is unknown, or invalid at that index or for the task."""
    name = names[index]
    if name not in config.steps:
        hint = (
            "Write a list in brackets: 'arms=[a,b]'."
            if "," in name
            else format_suggestion(name, ["base", *config.steps])
        )
        raise UserError(f"Arm {arm!r} has an unknown step {name!r}. {hint}")
    step = config.steps[name]
    if step.is_learner and index < len(names) - 1:
        raise UserError(f"Arm {arm}: {name} ends a chain. Put it last.")
    if step.task_types and config.task.type not in step.task_types:
        raise UserError(f"Arm {arm}: {name} cannot learn a {config.task.type} task. Remove the arm.")
    removers = [
        previous_name for previous_name in names[:index] if config.steps[previous_name].removes_lm_head
    ]
    if step.needs_lm_head and removers:
        raise UserError(
            f"Arm {arm}: {name} needs the language-model head, which {removers[0]} removes. Put it first."
        )
    if step.is_first and index > 0:
        raise UserError(f"Arm {arm}: {name} would ignore the steps before it. Put it first.")


def extend_chain(planner: Planner, chain: Chain, steps: Sequence[str]) -> Chain:
    """Return `chain` with the stages of each of `steps` added."""
    definitions = get_steps(planner.config.task.type)
    for step in steps:
        definition = definitions[get_builtin_name(step, planner.config.steps)]
        chain = definition.plan(planner, replace(chain, steps=(*chain.steps, step)), step)
    return chain
