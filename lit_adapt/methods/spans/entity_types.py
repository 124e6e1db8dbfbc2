"""The descriptions of a task's entity types, and their correspondence to a source's types."""

from lit_adapt.formats.spans.records import describe_label
from lit_adapt.methods.spans.arguments import SourceTaggerArguments
from lit_adapt.pipeline.chain import Chain, Planner


def get_queries(planner: Planner, step: str) -> dict[str, str] | None:
    """Return the description of each of the task's entity types, or None if it has no entities."""
    task = planner.get_task(step)
    if task.scored_split.type != "ner":
        return None
    descriptions = task.scored_split.descriptions | task.train.descriptions | planner.config.task.descriptions
    return {label: descriptions.get(label) or describe_label(label) for label in task.labels}


def match_source_types(planner: Planner, chain: Chain, step: str) -> dict[str, str] | None:
    """Return, for each of the task's types, the type of the source tagger with its name or description.

    Return None unless `chain` ends in a source tagger.
    """
    if not (chain.model_stage and isinstance(tagger := chain.model_stage.arguments, SourceTaggerArguments)):
        return None
    source_types = {
        key.casefold(): label
        for source in tagger.sources
        for label, query in source.queries.items()
        for key in (describe_label(label), query)
    }
    return {
        label: source_types[key.casefold()]
        for label, query in (get_queries(planner, step) or {}).items()
        for key in (describe_label(label), query)
        if key.casefold() in source_types
    }
