"""Files of entities, questions and relations, and their scores."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval

from lit_adapt import UserError
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.datasets.decontamination import NgramIndex
from lit_adapt.datasets.span_sources import read_span_source
from lit_adapt.formats.spans.files import read_span_inputs, read_span_rows
from lit_adapt.formats.spans.records import Span, SpanOptions, describe_label
from lit_adapt.formats.spans.tags import decode_tag_ranges
from lit_adapt.metrics.scores import METRICS
from lit_adapt.metrics.spans import compute_entity_statistics, score_answer
from tests.support.factories import write_jsonl

WORDS = ["Ada", "left", "New", "York", "Oslo"]
TEXT = " ".join(WORDS)
SPANS = [[0, 3, "PER"], [9, 17, "LOC"], [18, 22, "LOC"]]


def format_columns(tags, separator="\t"):
    return "".join(f"{word}{separator}{tag}\n" for word, tag in zip(WORDS, tags.split(), strict=True))


def make_mrc_row(label, starts, ends):
    return {
        "context": TEXT,
        "entity_label": label,
        "query": f"any {label}",
        "start_position": starts,
        "end_position": ends,
    }


ENTITY_FILES = {
    "bio.txt": format_columns("B-PER O B-LOC I-LOC B-LOC"),
    "iob1.txt": "-DOCSTART- -X- -X- O\n\n"
    + format_columns("I-PER O I-LOC I-LOC B-LOC", " NN I-NP ")
    + "\n\n",
    "bioes.conll": "\ufeff# id 1\r\n"
    + format_columns("S-PER O B-LOC E-LOC S-LOC", "  ").replace("\n", " \r\n"),
    "numbered.tsv": "".join(
        f"{index}\t{line}\n"
        for index, line in enumerate(format_columns("B-PER O B-LOC I-LOC B-LOC").splitlines())
    ),
    "bilou.tsv": format_columns("U-PER O B-LOC L-LOC U-LOC"),
    "lists.jsonl": json.dumps({"text": TEXT, "label": SPANS}),
    "spaced.jsonl": json.dumps(
        {
            "Text": TEXT,
            "spans": [
                {"start": start, "end": min(end + 1, 22), "type": label} for start, end, label in SPANS
            ],
        }
    ),
    "tokens.jsonl": json.dumps({"tokens": WORDS, "entities": [[0, 1, "PER"], [2, 4, "LOC"], [4, 5, "LOC"]]}),
    "tags.json": json.dumps(
        [{"tokens": WORDS, "ner_tags": ["B-PER", "O", "B-LOC", "I-LOC", "B-LOC"]}], indent=1
    ),
    "table.csv": f'text,entities\n{TEXT},"{json.dumps(SPANS).replace(chr(34), chr(34) * 2)}"\n',
    "mrc-ner.train": json.dumps(
        [make_mrc_row("PER", [0], [0]), make_mrc_row("LOC", [2, 4], [3, 4]), make_mrc_row("ORG", [], [])]
    ),
}


@pytest.mark.parametrize("name", ENTITY_FILES)
def test_every_format_gives_the_same_entities(tmp_path, name):
    (path := tmp_path / name).write_bytes(ENTITY_FILES[name].encode())
    (row,) = read_span_rows(path)
    assert (row.type, row.texts, [list(span[:3]) for span in row.spans]) == ("ner", (TEXT,), SPANS)
    assert {record.values for record in read_span_inputs(path, ["text"], "")} == {(TEXT,)}


ANSWER = {"text": "New York", "answer_start": 9}
QUESTION_ROW = {"question": "Where?", "context": TEXT}
QUESTIONS = [
    {"question": "Where?", "answers": [ANSWER]},
    {"question": "Why?", "answers": [], "is_impossible": True},
]
QUESTION_FILES = {
    "squad.json": json.dumps({"version": 2, "data": [{"paragraphs": [{"context": TEXT, "qas": QUESTIONS}]}]}),
    "datasets.jsonl": "\n".join(
        json.dumps(
            QUESTION_ROW
            | {"question": question, "answers": {key: [value] * count for key, value in ANSWER.items()}}
        )
        for question, count in (("Where?", 1), ("Why?", 0))
    ),
    "records.jsonl": "\n".join(
        json.dumps({"query": query, "context": TEXT, "spans": spans})
        for query, spans in (("Where?", [{"start": 9, "end": 17}]), ("Why?", []))
    ),
    "lists.csv": f'question,context,answers\nWhere?,{TEXT},"[""New York""]"\nWhy?,{TEXT},[]\n',
    "table.csv": f"question,context,answer\nWhere?,{TEXT},New York\nWhy?,{TEXT},\n",
}


@pytest.mark.parametrize("name", QUESTION_FILES)
def test_every_format_gives_the_same_questions(tmp_path, name):
    (path := tmp_path / name).write_text(QUESTION_FILES[name])
    rows = [
        (row.texts, row.spans)
        for row in read_span_rows(path, SpanOptions(["question", "context"], "answers"))
    ]
    assert rows == [(("Where?", TEXT), (Span(9, 17, "New York"),)), (("Why?", TEXT), ())]
    assert [(row.texts, row.spans) for row in read_span_rows(path)] == rows  # as a source is read


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a O\nb O\nc\n", "line 3: 'c' is not a token and a tag"),
        ("a.jsonl", json.dumps({"text": "ab", "entities": [[0, 3, "X"]]}), "line 1: the span 0 to 3"),
        (
            "a.jsonl",
            json.dumps({"tokens": ["a"], "ner_tags": [3]}),
            "is a number with no name",
        ),
        ("a.jsonl", json.dumps({"text": "ab"}), "no 'entities', only 'text'"),
        (
            "a.jsonl",
            json.dumps(QUESTION_ROW | {"answers": [ANSWER | {"answer_start": 8}]}),
            "holds ' New Yor', not 'New York'",
        ),
        ("a.json", QUESTION_FILES["squad.json"][:-3] + " ", "not valid JSON"),
        (
            "a.jsonl",
            json.dumps({"text": TEXT, "label": [[start, end - 1, label] for start, end, label in SPANS]}),
            "task.offsets=inclusive",
        ),
        ("a.txt", "\n", "is empty"),
    ],
)
def test_error_message_has_the_location(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_span_rows(tmp_path / name)


def test_relation_records_query_tail_entities_and_exclude_evaluation_text(tmp_path):
    rows = [
        {"text": "<< Aspirin >> blocks [[ COX-1 ]] and COX-2", "label": "INHIBITOR"},
        {"text": "<< Aspirin >> blocks COX-1 and [[ COX-2 ]]", "label": "INHIBITOR"},
        {"text": "[[[ Actin ]] binds << myosin >>", "label": "PART-OF"},
        {"text": "<< A >> is in the test [[ set ]]", "label": "PART-OF"},
    ]
    source = read_span_source(
        write_jsonl(tmp_path / "a.jsonl", rows),
        {"INHIBITOR": "inhibits"},
        NgramIndex(lambda: ["A is in the test set"]),
        None,
    )
    spans_by_query = {
        record.query: [record.context[span.start : span.end] for span in record.spans]
        for record in source.records
    }
    assert spans_by_query == {
        "inhibits: Aspirin": ["COX-1", "COX-2"],
        "PART OF: Aspirin": [],
        "PART OF: myosin": ["Actin"],
        "inhibits: myosin": [],
    }
    assert source.contaminated_text_count == 1


@pytest.mark.parametrize("name", ["bio.txt", "tokens.jsonl", "squad.json"])
def test_a_labelled_file_as_a_corpus_gives_whole_texts(tmp_path, name):
    (tmp_path / name).write_text((ENTITY_FILES | QUESTION_FILES)[name])
    assert list(read_texts(tmp_path / name, [])) == list(read_texts(tmp_path / name, ["text"])) == [TEXT]


def test_mrc_rows_of_a_sentence_need_not_be_adjacent(tmp_path):
    rows = [
        make_mrc_row("PER", [0], [0]),
        make_mrc_row("PER", [], []) | {"context": "Other"},
        make_mrc_row("LOC", [4], [4]),
    ]
    assert [len(row.spans) for row in read_span_rows(write_jsonl(tmp_path / "a.jsonl", rows))] == [2, 0]


def test_describe_label_splits_and_expands_names():
    assert list(map(describe_label, ["PER", "cell_line", "ProgramLanguage", "DNA"])) == [
        "person",
        "cell line",
        "program language",
        "DNA",
    ]


TAG = st.sampled_from(["O", "B-x", "I-x", "B-y", "I-y", "E-y", "S-x"])


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=8), min_size=1, max_size=5))
def test_entity_scores_equal_seqevals(sentences):
    gold, predicted = (
        [["B-x", *(pair[index] for pair in sentence)] for sentence in sentences] for index in (0, 1)
    )
    spans = (
        [[Span(*tag_range) for tag_range in decode_tag_ranges(tags)] for tags in tag_sequences]
        for tag_sequences in (gold, predicted)
    )
    statistics = compute_entity_statistics(*spans, ["x", "y"])
    expected = [seqeval.f1_score(gold, predicted), seqeval.f1_score(gold, predicted, average="macro")]
    expected += [seqeval.precision_score(gold, predicted), seqeval.recall_score(gold, predicted), 0]
    assert [metric(statistics) for metric in METRICS["ner"].values()] == pytest.approx(expected)


def test_answer_scores_equal_precomputed_values():
    gold = ["Denver Broncos", "The Broncos of Denver, Colorado"]
    assert score_answer(gold, "the Denver Broncos.") == (1, 1)
    # The prediction's 3 words are among the 4 normalised words of the second gold answer.
    assert score_answer(gold, "Broncos of Colorado") == (pytest.approx(6 / 7), 0)
    assert [score_answer(*pair) for pair in (([], ""), ([], "x"), (gold, ""))] == [(1, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "1-1\t0-3\tAnna\tO\n1-2\t4-7\tAnn\tB-x\n"),
        ("a.csv", "text,entities\nAnna Ann,\"[(5, 8, 'x')]\"\n"),
        (
            "a.json",
            '{"Text": "Anna Ann", "tokens": [{}], "label": [{"start": 5, "end": 8, "labels": ["x"]}]}',
        ),
        ("a.json", '{"text": "Anna Ann", "tokens": ["Anna", "Ann"], "ner_tags": ["O", "B-x"]}'),
        ("a.json", '{"question": "Who?", "context": "Anna Ann", "answer": "Ann"}'),
    ],
)
def test_annotation_tools_exports_give_the_same_span(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (row,) = read_span_rows(tmp_path / name)
    assert (row.texts[-1], [span[:2] for span in row.spans]) == ("Anna Ann", [(5, 8)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Ann\tB-x\tO\nLee\tI-x\tB-x\n", "several columns"),
        ('{"tokens": [""], "tags": ["B-x"]}', "holds only whitespace"),
    ],
)
def test_ambiguous_gold_spans_are_rejected(tmp_path, content, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        read_span_rows(tmp_path / "a.txt")


def test_prediction_inputs_are_not_modified(tmp_path):
    (tmp_path / "a.txt").write_bytes(b" It closed I-95.\r\n")
    assert next(read_span_inputs(tmp_path / "a.txt", ["text"], "")).values == (" It closed I-95.",)
    assert next(read_span_inputs(tmp_path, ["text"], "")).values == (" It closed I-95.\r\n",)
    (tmp_path / "a.json").write_text('{"text": "a", "body": "b"}')
    with pytest.raises(UserError, match="no 'bdoy'"):
        next(read_span_inputs(tmp_path / "a.json", ["bdoy"], ""))
