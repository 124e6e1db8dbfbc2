"""Selection of entity-dense domain text for span-masked DAPT, as in CrossNER (Liu et al. 2021).

The selection is the paper's integrated corpus: the texts with several entities, plus repeats of those with a
domain-specific one. The paper matches DBpedia's lists. Here the names are the training split's mentions and
any lists that the user gives.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import regex

from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.split import Split
from lit_adapt.errors import UserError
from lit_adapt.formats.characters import UNSPACED_SCRIPTS
from lit_adapt.formats.spans.records import describe_label
from lit_adapt.formats.writing import write_rows
from lit_adapt.methods.pretraining.plan import NamedTexts, plan_task_adaptation
from lit_adapt.methods.spans.config import EntityDAPTStep
from lit_adapt.pipeline.chain import Chain, Planner
from lit_adapt.pipeline.corpora import read_domain_corpus
from lit_adapt.pipeline.stage import Output, Stage, StageArguments, StageContext, Summary, TextSource

SELECTION_FILE = "selected.jsonl"
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]|[\w--[{UNSPACED_SCRIPTS}]]+", regex.VERSION1)
_GENERIC_TYPES = {"person", "organisation", "organization", "location", "country", "miscellaneous"}

type Name = tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class EntitySelectionArguments(StageArguments):
    """Selects the texts of `corpus` that contain the mentions of `train` or the `listed_names`."""

    kind = "select_entities"
    runner = "lit_adapt.methods.spans.entity_selection:run_entity_selection"

    corpus: Corpus
    train: Split
    listed_names: Corpus
    min_entities: int
    task_repeats: int

    def list_text_sources(self) -> Sequence[TextSource]:
        return [self.corpus]


def plan_entity_dapt(planner: Planner, chain: Chain, step: str) -> Chain:
    """Return `chain` with adaptation to the task's texts and to the entity-dense texts of `domain.files`."""
    settings: EntityDAPTStep = planner.config.steps[step]
    corpus = planner.read_corpus(step, read_domain_corpus)
    setting = f"steps.{step}.entity_lists"
    arguments = EntitySelectionArguments(
        corpus=corpus,
        train=planner.get_train_split(chain, step),
        listed_names=Corpus(
            files=planner.inputs.read_files(settings.entity_lists, setting, ["text"], setting)
        ),
        min_entities=settings.min_entities,
        task_repeats=settings.task_repeats,
    )
    # With `task.shots`, a seed may use only the mentions of its own labelled rows.
    chain = replace(chain, is_seeded=chain.is_seeded or planner.get_task(step).shots is not None)
    stage = Stage(f"{chain.name} selection", step, arguments, f"{corpus.num_texts:,} texts")
    selection = NamedTexts(chain.name, Output(stage, SELECTION_FILE))
    return plan_task_adaptation(planner, chain, step, extra=selection, extra_text_count=corpus.num_texts)


def split_name(text: str) -> Name:
    """Return the words of `text`. Case is preserved, as it distinguishes `US` from `us`."""
    return tuple(_WORD.findall(unicodedata.normalize("NFC", text)))


class Gazetteer:
    """Finds `names` in texts as whole words, whatever the punctuation and spacing between those."""

    def __init__(self, names: Iterable[Name]) -> None:
        self._names = set(filter(None, names))
        self._lengths_by_first_word: dict[str, set[int]] = defaultdict(set)
        for name in self._names:
            self._lengths_by_first_word[name[0]].add(len(name))

    def find_names(self, text: str) -> set[Name]:
        """Return the distinct names in `text`: the longest at each position, without overlaps."""
        words = split_name(text)
        matches = set()
        end = 0
        for start, word in enumerate(words):
            if start >= end and word in self._lengths_by_first_word:
                candidates = {words[start : start + length] for length in self._lengths_by_first_word[word]}
                if name := max(candidates & self._names, key=len, default=None):
                    matches.add(name)
                    end = start + len(name)
        return matches


def run_entity_selection(context: StageContext, arguments: EntitySelectionArguments) -> Summary:
    """Write each text with `min_entities` names once, and each with a specific name `task_repeats` times."""
    train = arguments.train
    mentions = [
        (split_name(text[span.start : span.end]), span.label)
        for (text,), spans in zip(train.texts, train.labels, strict=True)
        for span in spans
    ]
    gazetteer = Gazetteer([*(name for name, _ in mentions), *map(split_name, arguments.listed_names)])
    specific_names = {name for name, label in mentions if describe_label(label).lower() not in _GENERIC_TYPES}
    summary = {"entity_level_texts": 0, "task_level_texts": 0}

    def iterate_rows() -> Iterator[dict[str, str]]:
        for text in arguments.corpus:
            names = gazetteer.find_names(text)
            is_dense = len(names) >= arguments.min_entities
            is_specific = arguments.task_repeats > 0 and not names.isdisjoint(specific_names)
            summary["entity_level_texts"] += is_dense
            summary["task_level_texts"] += is_specific
            yield from [{"text": text}] * (is_dense + is_specific * arguments.task_repeats)

    write_rows(context.directory / SELECTION_FILE, iterate_rows())
    if not any(summary.values()):
        raise UserError(
            f"No text of domain.files contains min_entities={arguments.min_entities} known entity names. "
            "Lower min_entities, add names with entity_lists=FILES, or use `dapt`."
        )
    return summary
