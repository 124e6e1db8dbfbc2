"""Annotation tools' exports: tag schemes, token-per-line layouts and offset conventions."""

# ruff: noqa: RUF001

import json
import random
import re
import unicodedata

import pytest
from seqeval import scheme as seqeval
from seqeval.metrics.sequence_labeling import get_entities

from lit_adapt import UserError
from lit_adapt.datasets.corpus import read_texts
from lit_adapt.formats.spans.files import read_span_inputs, read_span_rows
from lit_adapt.formats.spans.records import Span, SpanOptions, SpanRecord, filter_located
from tests.support.factories import write_jsonl

TEXTS = ["Ada Lee left Oslo", "Nobody came", "Bo saw New York"]
RANGES = [[[0, 7, "PER"], [13, 17, "LOC"]], [], [[0, 2, "PER"], [7, 15, "LOC"]]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "O"], ["B-PER", "O", "B-LOC", "I-LOC"]]
EXPECTED = list(zip(TEXTS, RANGES, strict=True))
QUESTION_OPTIONS = SpanOptions(["question", "context"], "answers")


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode())
    return directory / name


def read_entities(path, **options):
    rows = read_span_rows(path, SpanOptions(**options))
    return [(row.texts[0], [list(span[:3]) for span in row.spans]) for row in rows]


def format_columns(template, separator="\n", comment=""):
    """Return `TEXTS` with one line of `template` for each token."""
    return separator.join(
        comment.format(text=text)
        + "".join(
            template.format(sentence=sentence_number, index=index, token=token, tag=tag, type=tag[2:] or "O")
            + "\n"
            for index, (token, tag) in enumerate(zip(text.split(), tags, strict=True), start=1)
        )
        for sentence_number, (text, tags) in enumerate(zip(TEXTS, TAGS, strict=True), start=1)
    )


def format_objects(make_row):
    return "".join(json.dumps(make_row(text, ranges)) + "\n" for text, ranges in EXPECTED)


def make_label_studio_task(text, ranges):
    values = [
        {"start": start, "end": end, "text": text[start:end], "labels": [label]}
        for start, end, label in ranges
    ]
    results = [{"type": "labels", "value": value} for value in values]
    return {"data": {"text": text}, "annotations": [{"result": [*results, {"type": "relation"}]}]}


def format_token_lists(format_list):
    rows = (
        f'"{format_list(text.split())}","{format_list(tags)}"\n'
        for text, tags in zip(TEXTS, TAGS, strict=True)
    )
    return "tokens,ner_tags\n" + "".join(rows)


CONLLU = "{index}\t{token}\t_\tX\t_\t_\t0\tdep\t_\t"
EXPORTS = {
    "chunks.txt": "-DOCSTART- -X- O O\n\n" + format_columns("{token} NN I-NP {tag}"),
    "io.txt": format_columns("{token}\t{type}"),
    "indented.txt": format_columns("  {token} {tag}"),
    "middle.iob2": format_columns("{index}\t{token}\t{tag}\t-\t-", comment="# text = {text}\n"),
    "comments.txt": format_columns("{token} {tag}", comment="# sentence\n#\n"),
    "remarks.tsv": format_columns("{token}\t{tag}").replace("B-LOC", "B-LOC\tQ585", 1),
    "sentence_ids.tsv": format_columns("{sentence}\t{token}\t{tag}", ""),
    "named_ids.tsv": format_columns("s{sentence}\t{index}\t{token}\t{tag}", ""),
    "trailing_ids.tsv": format_columns("{token}\t{tag}\t{sentence}", ""),
    "token_indices.tsv": format_columns("{index}\t{token}\t{tag}", ""),
    "header.tsv": "token\ttag\n" + format_columns("{token}\t{tag}", "\t\n"),
    "header.csv": "sentence_id,POS,Word,Tag\n" + format_columns('{sentence},NN,"{token}",{tag}', ""),
    "io_header.txt": "Wort\tLabel\n" + format_columns("{token}\t{type}"),
    "tag_first.txt": format_columns("{tag}\t{token}"),
    "document_ids.tsv": format_columns("d1\t{token}\t{tag}"),
    "stray_blank.tsv": format_columns("{sentence}\t{token}\t{tag}", "").replace("\n", "\n\t\t\n", 1),
    "first_row_ids.csv": "Sentence #,Word,Tag\n"
    + re.sub(
        r"(?m)^Sentence: \d/[2-9]|/1", "", format_columns("Sentence: {sentence}/{index},{token},{tag}", "")
    ),
    "misc.conllu": format_columns(CONLLU + "Gloss=x|NE={tag}", comment="# text = {text}\n"),
    "sparse_misc.conllu": format_columns(CONLLU + "name={tag}").replace("name=O", "_"),
    "last_column.conllu": format_columns(CONLLU + "{tag}"),
    "plus.conllup": "# global.columns = ID FORM NE\n" + format_columns("{index}\t{token}\t{tag}"),
    "doccano.jsonl": format_objects(
        lambda text, ranges: {
            "text": text,
            "label": ["news"],
            "entities": [
                {"start_offset": start, "end_offset": end, "label": label} for start, end, label in ranges
            ],
        }
    ),
    "prodigy.jsonl": '{"text": "Wrong", "spans": [[0, 5, "PER"]], "answer": "reject"}\n'
    + format_objects(
        lambda text, ranges: (
            {"text": text, "tokens": [{"text": "x"}], "answer": "accept"}
            | ({"spans": ranges} if ranges else {})
        )
    ),
    "label_studio.json": json.dumps([make_label_studio_task(*row) for row in EXPECTED]),
    "spacy_pairs.json": json.dumps([[text, {"entities": ranges}] for text, ranges in EXPECTED]),
    "spacy_groups.jsonl": format_objects(
        lambda text, ranges: {"text": text, "ents": [], "spans": {"sc": ranges}}
    ),
    "pairs.jsonl": format_objects(
        lambda text, ranges: {
            "text": text,
            "entities": [{"span": [start, end], "type": label} for start, end, label in ranges],
        }
    ),
    "parallel.jsonl": format_objects(
        lambda text, ranges: {
            "text": text,
            "entities": {
                key: [entity[index] for entity in ranges]
                for index, key in enumerate(["start", "end", "label"])
            },
        }
    ),
    "python.csv": format_token_lists(str),
    "numpy.csv": format_token_lists(lambda items: str(items).replace(",", "")),
    "tag_strings.csv": "text,labels\n"
    + "".join(f"{text},{' '.join(tags)}\n" for text, tags in zip(TEXTS, TAGS, strict=True)),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_entities_and_prediction_inputs(tmp_path, name):
    path = write_file(tmp_path, name, EXPORTS[name])
    assert read_entities(path) == EXPECTED
    assert [record.values[0] for record in read_span_inputs(path, ["text"], "")][-3:] == TEXTS


@pytest.mark.parametrize("name", ["io.txt", "sentence_ids.tsv", "header.csv", "misc.conllu", "numpy.csv"])
def test_an_export_as_a_corpus_gives_its_sentences(tmp_path, name):
    assert list(read_texts(write_file(tmp_path, name, EXPORTS[name]), ["text"])) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Plan B\nTake vitamin E daily\nO come all ye\nIt closed I-95.\n"),
        ("a.csv", "name,blood,text\nAda,O,fine\nBo,B,well\nCy,O,good\n"),
        ("a.tsv", "text\tlabel\nthe first long text\tO\nthe second long text\tB-x\n"),
    ],
)
def test_other_text_is_not_read_as_tokens_and_tags(tmp_path, name, content):
    assert len(list(read_texts(write_file(tmp_path, name, content), ["text"]))) == content.count("\n") - (
        name != "a.txt"
    )


def encode_tags(entities, token_count, scheme):
    """Return tags in `scheme`, whose letters are for a single, first, inner and last token."""
    tags = ["O"] * token_count
    for label, first_index, last_index in entities:
        letters = (
            scheme[0]
            if first_index == last_index
            else scheme[1] + scheme[2] * (last_index - first_index - 1) + scheme[3]
        )
        tags[first_index : last_index + 1] = [f"{letter}-{label}" for letter in letters]
    return tags


@pytest.mark.parametrize("notation", ["{}-{}", "{}_{}", "{1}-{0}"])
@pytest.mark.parametrize(
    ("scheme", "reference"),
    [
        ("BBII", seqeval.IOB2),
        ("EIIE", seqeval.IOE2),
        ("SBIE", seqeval.IOBES),
        ("UBIL", seqeval.BILOU),
        ("SBME", None),
    ],
)
def test_random_entities_are_decoded_as_seqeval_does(tmp_path, scheme, reference, notation):
    rng = random.Random(0)
    iob1_tags = [rng.choices(["O", "I-x", "I-y", "B-x"], k=rng.randint(1, 8)) for _ in range(100)]
    entities = [get_entities(tags) for tags in iob1_tags]
    encoded_tags = [
        encode_tags(row_entities, len(tags), scheme)
        for row_entities, tags in zip(entities, iob1_tags, strict=True)
    ]
    if reference:
        strict_entities = seqeval.Entities(encoded_tags, reference).entities
        assert [
            [(entity.tag, entity.start, entity.end - 1) for entity in row_entities]
            for row_entities in strict_entities
        ] == entities
    expected = [
        [[3 * first_index, 3 * last_index + 2, label] for label, first_index, last_index in row_entities]
        for row_entities in entities
    ]
    for sentences in (iob1_tags, encoded_tags):
        content = "\n".join(
            "".join(f"ab {tag if tag == 'O' else notation.format(*tag.split('-'))}\n" for tag in tags)
            for tags in sentences
        )
        assert [spans for _, spans in read_entities(write_file(tmp_path, "a.txt", content))] == expected


@pytest.mark.parametrize(
    ("content", "text", "entities"),
    [
        ("Ada B\nLee I\nleft O\n", "Ada Lee left", ["Ada Lee"]),
        ("Ada\tB-x\n \tO\nleft\tO\n", "Ada left", ["Ada"]),
        ("Ada B-x\n  O\nleft O\n", "Ada left", ["Ada"]),
        ("so _ O\nAda Lee _ B-x\nleft _ O\n", "so Ada Lee left", ["Ada Lee"]),
        ('# O\n#oslo B-x\n" O\n', '# #oslo "', ["#oslo"]),
        ("李 B-x\n明 E-x\n买 O\nP S-x\nC O\n。 O\n", "李明买PC。", ["李明", "P"]),
        ("李明 B-x\n喜欢 O\nNew B-x\nYork I-x\n。 O\n", "李明喜欢New York。", ["李明", "New York"]),
        ("서\tB-x\n울\tI-x\n에\tO\n \tO\n가\tO\n", "서울에 가", ["서울"]),
        ("Ada B-x\n#a=1 O\nleft O\n", "Ada #a=1 left", ["Ada"]),
        ("we O\nlike O\n北京 B-x\n", "we like 北京", ["北京"]),
    ],
)
def test_tokens_are_joined_with_natural_spacing(tmp_path, content, text, entities):
    ((actual, spans),) = read_entities(write_file(tmp_path, "a.txt", content))
    assert (actual, [text[start:end] for start, end, _ in spans]) == (text, entities)


def test_columns_separated_by_spaces_are_read_from_a_csv_suffix(tmp_path):
    assert read_entities(write_file(tmp_path, "a.csv", format_columns("{token} {tag}"))) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "label"),
    [
        ({"entities": [], "tags": ["news", "travel"]}, "entities"),
        ({"entities": [[0, 3, "x"]], "spans": []}, "spans"),
    ],
)
def test_an_empty_entity_column_is_not_replaced_by_another_column(tmp_path, cells, label):
    path = write_file(tmp_path, "a.jsonl", json.dumps({"text": "Ada left"} | cells))
    assert read_entities(path, label=label) == [("Ada left", [])]


def test_conllu_has_multiword_tokens_and_spacing_as_written(tmp_path):
    words = [("1-2", "del", "_"), (1, "de", "_"), (2, "el", "_"), ("3-4", "Ada's", "_"), (3, "Ada", "NE=B-x")]
    words += [(4, "'s", "_"), ("4.1", "ghost", "_"), (5, "Perú", "NE=B-x|SpaceAfter=No"), (6, ".", "_")]
    content = "".join(CONLLU.format(index=index, token=token) + f"{misc}\n" for index, token, misc in words)
    assert read_entities(write_file(tmp_path, "a.conllu", content)) == [
        ("del Ada's Perú.", [[4, 7, "x"], [10, 14, "x"]])
    ]


def test_task_label_selects_among_tag_columns(tmp_path, run_cli):
    path = write_file(tmp_path, "a.txt", format_columns("{token}\t{tag}\t{token}\tB-other"))
    arguments = ["inspect", "--json", "task.type=ner", f"task.train={path}"]
    status, _, error = run_cli(*arguments)
    assert (status, "task.label=N" in error) == (2, True)
    assert json.loads(run_cli(*arguments, "task.label=1")[1])["train"]["labels"] == {"LOC": 2, "PER": 2}


def test_tag_ids_get_their_names_from_parquet_metadata_or_task_tags(tmp_path):
    datasets = pytest.importorskip("datasets")
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    columns = {
        "tokens": [text.split() for text in TEXTS],
        "ner_tags": [list(map(names.index, tags)) for tags in TAGS],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column(
        "ner_tags", datasets.List(datasets.ClassLabel(names=names))
    )
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_csv(tmp_path / "a.csv")
    assert read_entities(tmp_path / "a.parquet") == read_entities(tmp_path / "a.csv", tags=names) == EXPECTED
    with pytest.raises(UserError, match=r"task\.tags="):
        read_entities(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\nb B-x\nc PER\nd B-y\n", "line 3: 'PER' is not O or a tag"),
        ("a O\nb B-x\nc 0\n", "line 3"),
        ("a O\nb B-x|B-y\nc B-x\n", "line 2"),
        (format_columns("{sentence}\t{token}\t{tag}", "").replace("1", "n/a", 1), "is not a sentence id"),
        ("a B.x\nb I.x\nc O\nd O\nf O\n", "line 1"),
        ('{"text": "北京好", "tokens": ["北京", "好"], "spans": [[0, 1, "x"]]}', "offsets=words"),
        ("a DT\nb NN\n", "no column of entity tags"),
        (format_columns("{token} {tag}") + "\na NN B-NP O\nb NN I-NP O\n", "line 14"),
        (format_columns(CONLLU + "_"), "no column of entity tags"),
        (format_columns(CONLLU + "A={tag}|B=B-x"), "several columns"),
        ('{"text": "ab", "spans": [[0, 2, "x"]]}\n{"text": "ab", "label": [[0, 2, "x"]]}', "Use one key"),
        (
            '{"text": "a b c", "spans": [{"offsets": [[0, 1], [4, 5]], "type": "x"}]}',
            "not one start and one end",
        ),
        ('{"tokens": ["a", "b"], "tags": ["B-x"]}', "1 tags in 'tags' for 2 tokens"),
    ],
)
def test_ambiguous_or_invalid_annotations_are_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_entities(write_file(tmp_path, "a.txt", content))


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


ENCODERS = {
    "utf16": lambda prefix, entity: (count_utf16_units(prefix), count_utf16_units(prefix + entity)),
    "utf8": lambda prefix, entity: (len(prefix.encode()), len((prefix + entity).encode())),
    "lf": lambda prefix, entity: tuple(len(text.replace("\r\n", "\n")) for text in (prefix, prefix + entity)),
    "nfc": lambda prefix, entity: tuple(
        len(unicodedata.normalize("NFC", text)) for text in (prefix, prefix + entity)
    ),
    "inclusive": lambda prefix, entity: (len(prefix), len(prefix + entity) - 1),
    "one_based": lambda prefix, entity: (len(prefix) + 1, len(prefix + entity) + 1),
    "one_based_inclusive": lambda prefix, entity: (len(prefix) + 1, len(prefix + entity)),
}
SCRIPTS = {
    "latin": (" ", ["Ada Lee", "Oslo", "Malmö", "Bergen", "Paris"], ["we", "met", "again", "there"]),
    "cyrillic": (" ", ["Анна", "Омск", "Пётр", "Сочи", "Тверь"], ["вчера", "едет", "летом", "дом"]),
    "devanagari": (" ", ["भारत", "दिल्ली", "मोहन", "पुणे", "गंगा"], ["आज", "गया", "नदी", "शहर"]),
    "han": ("", ["李小明", "北京", "上海", "王芳", "成都"], ["昨天", "去了", "，", "开会", "。", "和"]),
}


def make_annotated_rows(script, seed):
    """Return 30 (text before, entity, text after) triples, of which some have an emoji and a CRLF."""
    rng = random.Random(seed)
    separator, names, words = SCRIPTS[script]
    return [
        (
            "🎉 e\u0301🎉\r\n" * (index % 10 == 0) + separator.join(rng.choices(words, k=2)) + separator,
            rng.choice(names),
            separator + separator.join(rng.choices(words, k=3)),
        )
        for index in range(30)
    ]


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("convention", ENCODERS)
def test_offsets_are_converted_if_texts_match_and_otherwise_rejected(tmp_path, script, convention):
    for seed in range(5):
        segments = make_annotated_rows(script, seed)
        expected = [("".join(row), [[len(row[0]), len(row[0] + row[1]), "x"]]) for row in segments]
        reference_path = write_jsonl(
            tmp_path / "clean.jsonl", [{"text": text, "label": spans} for text, spans in expected]
        )
        assert read_entities(reference_path) == expected

        spans = [
            dict(zip(("start", "end"), ENCODERS[convention](*row[:2]), strict=True), label="x")
            for row in segments
        ]
        pairs = list(zip(segments, spans, strict=True))
        rows_with_text = [{"text": "".join(row), "label": [span | {"text": row[1]}]} for row, span in pairs]
        assert read_entities(write_jsonl(tmp_path / "stated.jsonl", rows_with_text)) == expected

        path = write_jsonl(
            tmp_path / "bare.jsonl", [{"text": "".join(row), "label": [span]} for row, span in pairs]
        )
        assert read_entities(path, offsets=convention) == expected
        if script != "han" or not convention.startswith("one_based"):
            with pytest.raises(UserError, match=r"task\.offsets="):
                read_entities(path)


@pytest.mark.parametrize("template", ["we saw {}s harbour", "see #visit{}now today", "a pro{} rally"])
def test_entities_inside_words_are_not_an_offset_mismatch(tmp_path, template):
    start = template.index("{")
    expected = [
        (template.format(name), [[start, start + len(name), "x"]])
        for name in ("Oslo", "Lima", "Bern", "Turin")
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "label": spans} for text, spans in expected])
    assert read_entities(path) == expected


@pytest.mark.parametrize(
    "ranges", [[[0, 2, "x"], [3, 4, "x"]], [[6, 16, "x"]]], ids=["word indices", "shifted"]
)
def test_offsets_in_another_unit_are_rejected(tmp_path, ranges):
    with pytest.raises(UserError, match=r"task\.offsets="):
        read_entities(
            write_jsonl(tmp_path / "a.jsonl", [{"text": "Anna Leeson left Oslo today", "label": ranges}] * 3)
        )


def test_an_entity_text_may_differ_in_whitespace(tmp_path):
    span = {"start": 0, "end": 10, "text": "Ada Lee\\nX", "labels": ["x", "y"]}
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "Ada  Lee\nX left", "label": [span]}])
    assert read_entities(path)[0][1] == [[0, 10, "x"], [0, 10, "y"]]


def test_an_answer_without_a_usable_offset_is_scored_but_not_trained_on(tmp_path):
    context = "🎉 Ada left Oslo."
    answers = [
        [{"text": "the city", "answer_start": -1}, {"text": "Oslo", "answer_start": 12}],
        [{"text": "", "answer_start": -1}],
        {"text": ["oslo"], "answer_start": [-1]},
        "Norway",
    ]
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"question": "?", "context": context, "answers": answer} for answer in answers]
    )
    spans = [row.spans for row in read_span_rows(path, QUESTION_OPTIONS)]
    oslo = Span(11, 15, "Oslo")
    assert spans == [(oslo, Span(0, 0, "the city")), (), (oslo,), (Span(0, 0, "Norway"),)]
    records = filter_located(SpanRecord("?", context, row_spans, "answer") for row_spans in spans)
    assert [record.spans for record in records] == [(oslo,), (), (oslo,)]
