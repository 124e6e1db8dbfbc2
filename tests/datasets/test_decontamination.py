"""Evaluation text is found in other text regardless of line and sentence boundaries."""

import hashlib
import json
import random
import string
import textwrap
import unicodedata
from pathlib import Path

import pytest

from lit_adapt.config.loader import load_config
from lit_adapt.datasets import decontamination
from lit_adapt.datasets.corpus import Corpus
from lit_adapt.datasets.corpus_views import iterate_unlabelled_rows
from lit_adapt.datasets.decontamination import NgramIndex
from lit_adapt.datasets.pool import Pool, has_punctuation_variants, write_pool
from lit_adapt.datasets.split import Split
from lit_adapt.methods.selection.command import plan_selection
from lit_adapt.pipeline.file_cache import FileCache
from lit_adapt.pipeline.inputs import Inputs
from tests.support.factories import write_jsonl

SENTENCE = "Aspirin lowered the risk of stroke in Dr. Lee's older patients, by a fifth or more in all."
COMMON_PHRASE = "There was no significant difference between the two groups"
LONG_CLAUSE = "the weather in the mountains stayed cold and wet for the whole summer"
KOREAN = "배우들의 연기가 정말 훌륭했고 이야기도 감동적이었다"
THAI = "ภาพยนตร์เรื่องนี้สนุกมากและนักแสดงทุกคนแสดงได้ยอดเยี่ยมจนอยากกลับไปดูอีกครั้ง"
ALPHABETS = {
    "latin": (string.ascii_lowercase + "éñ", " "),
    "cyrillic": ("".join(map(chr, range(0x430, 0x450))), " "),
    "devanagari": ("".join(map(chr, range(0x915, 0x928))), " "),
    "hangul": ("".join(map(chr, range(0xAC00, 0xAE00))), " "),
    "han": ("".join(map(chr, range(0x4E00, 0x5000))), ""),
    "thai": ("".join(map(chr, range(0xE01, 0xE2F))), ""),
}


def decontaminate_texts(texts, evaluation_texts):
    return list(Corpus(texts, matches=NgramIndex(lambda: evaluation_texts).find_matches(texts)))


def read_corpus(directory, lines, evaluation_texts, *overrides):
    (directory / "corpus.txt").write_text("\n".join(lines))
    exclusion_path = write_jsonl(directory / "excluded.jsonl", [{"text": text} for text in evaluation_texts])
    config = load_config(None, [f"domain.exclude={exclusion_path}", *overrides])
    inputs = Inputs(config, FileCache(directory))
    files = inputs.read_files(
        [str(directory / "corpus.txt")], "", ["text"], "", config.domain.sentence_language
    )
    return inputs.make_corpus("dapt", files=files)


@pytest.mark.parametrize(
    ("evaluation_text", "texts", "expected"),
    [
        ("Great film!", ["great  FILM"], []),
        ("Great film!", ["Great film! I loved it."], ["Great film! I loved it."]),
        (
            "Great film!",
            ["[12] Great film!", "Great film! https://example.org"],
            ["[12]", "https://example.org"],
        ),
        ("It\u2019s café time", ["it's cafe\u0301 time."], []),
        ("It does not work for me at all.", ["17 It does not work for me at all."], ["17"]),
        (SENTENCE, [f"We ran a trial. {SENTENCE} More is needed."], ["We ran a trial. More is needed."]),
        (SENTENCE, [f"We ran a trial.{SENTENCE}More"], ["We ran a trial. More"]),
        (SENTENCE, [f"He said \u201c{SENTENCE}\u201d twice"], ["He said twice"]),
        (SENTENCE, [f"12 {SENTENCE} http://example.org/a"], ["12 http://example.org/a"]),
        (SENTENCE, ["Intro. Aspirin", SENTENCE[8:-5], "all.", "Outro."], ["Intro.", "Outro."]),
        (SENTENCE, [SENTENCE.replace("'s", " 's").replace(",", " ,")], []),
        (f"A new trial {SENTENCE}", [SENTENCE], []),
        ("A new trial The side effects were mild and passed", ["The side effects were mild and passed"], []),
        (
            f"{SENTENCE} The side effects were mild and passed. Good.",
            ["The side effects were mild and passed"],
            [],
        ),
        (f"{SENTENCE}<br /><br />Tom &amp; Ann don#39;t.", [f"{SENTENCE} Tom & Ann don't."], []),
        (f"Café {SENTENCE}", [f"Title <p>Caf&eacute; {SENTENCE}</p> End"], ["Title End"]),
        ("今天股市大涨投资者都很高兴。", ["快讯\uff1a今天股市大涨投资者都很高兴。"], ["快讯\uff1a"]),
        (KOREAN, [f"1 {unicodedata.normalize('NFD', KOREAN)}"], ["1"]),
        (f"ชอบ{THAI}", [THAI[:30], THAI[30:]], []),
        ("포스터가 안티였던 영화", ["좋아요 포스터가 안티였던 영화 봤다"], ["좋아요 봤다"]),
        ("किताब", ["कातिब"], ["कातिब"]),
        ("\U0001f44d", ["\U0001f44e", "\U0001f44d"], ["\U0001f44e"]),
    ],
)
def test_evaluation_text_is_removed_and_other_text_is_retained(evaluation_text, texts, expected):
    assert decontaminate_texts(texts, [evaluation_text]) == expected


@pytest.mark.parametrize(
    ("evaluation_text", "text"),
    [
        (f"{COMMON_PHRASE} at either visit.", f"{COMMON_PHRASE}."),
        (f"{COMMON_PHRASE} at either visit.", f"{COMMON_PHRASE} in weight."),
        (f"As we had expected, {COMMON_PHRASE.lower()}.", f"In sum, {COMMON_PHRASE.lower()}."),
        (
            "Both groups were similar at baseline in age.",
            "Both groups were similar at baseline in age and sex.",
        ),
        ("Further studies are needed.", "However, further studies are needed."),
        ("A copy must have the same letters", "E copy must have the same letters"),
    ],
)
def test_common_phrases_are_retained(evaluation_text, text):
    assert decontaminate_texts([text], [evaluation_text]) == [text]


@pytest.mark.parametrize("width", [25, 80, 1000])
@pytest.mark.parametrize(
    ("evaluation_text", "copy"),
    [
        (f"{COMMON_PHRASE}.", COMMON_PHRASE.lower()),
        (f"A long title that fills half of the row, with no full stop {COMMON_PHRASE}.", f"{COMMON_PHRASE}."),
        (f"{SENTENCE} {COMMON_PHRASE}. More follows.", f"{COMMON_PHRASE}."),
        (
            f"{SENTENCE} The side effects were mild and passed. Good.",
            "The side effects were mild and passed.",
        ),
        (f"{THAI[::-1]} {THAI} {THAI[::-1]}", THAI),
        (f"First {LONG_CLAUSE} {COMMON_PHRASE} too.", f"{LONG_CLAUSE} {COMMON_PHRASE.lower()}"),
    ],
)
def test_copies_as_short_as_a_common_phrase_are_removed(evaluation_text, copy, width):
    lines = textwrap.wrap(f"we quote {copy} and stop", width)
    assert " ".join(decontaminate_texts(lines, [evaluation_text])) == "we quote and stop"


def test_parts_of_an_edited_copy_are_counted_together():
    evaluation_text = f"{COMMON_PHRASE} and {LONG_CLAUSE} here."
    assert decontaminate_texts([f"{COMMON_PHRASE} but {LONG_CLAUSE} there."], [evaluation_text]) == [
        "but there."
    ]


@pytest.mark.parametrize("script", ALPHABETS)
@pytest.mark.parametrize("seed", range(5))
def test_texts_inserted_at_random_boundaries_are_removed_exactly(monkeypatch, script, seed):
    monkeypatch.setattr(decontamination, "_CHUNK_SIZE", 100)
    generator = random.Random(seed)
    alphabet, word_separator = ALPHABETS[script]

    def make_text(word_count):
        words = ("".join(generator.choices(alphabet, k=generator.randint(4, 8))) for _ in range(word_count))
        return word_separator.join(words)

    def get_letters(texts):
        return [
            character for character in unicodedata.normalize("NFC", "".join(texts)) if character.isalnum()
        ]

    evaluation_texts = [make_text(generator.randint(8, 40)) for _ in range(20)]
    clean_texts = [make_text(generator.randint(1, 30)) for _ in evaluation_texts]
    separators = ["", " ", ". ", ".", "\n", "\u0964", "\u06d4", "\u061f", ".\u00bb", "\u2026"]
    document = "".join(
        clean_text + generator.choice(separators) + leaked_text + generator.choice(separators)
        for clean_text, leaked_text in zip(clean_texts, evaluation_texts, strict=True)
    )
    width = generator.choice([7, 80, 10_000])
    lines = [line for paragraph in document.split("\n") for line in textwrap.wrap(paragraph, width)]
    lines = [unicodedata.normalize(generator.choice(["NFC", "NFD"]), line) for line in lines]
    assert get_letters(decontaminate_texts(lines, evaluation_texts)) == get_letters(clean_texts)


def test_short_text_is_found_after_sentence_splitting(tmp_path):
    lines = ["Loved it. Go see it!", "The plot is thin. Great film!"]
    corpus = read_corpus(tmp_path, lines, [lines[0], "Great film!"], "domain.split_sentences=true")
    assert list(corpus) == ["The plot is thin."]


def test_corpus_identity_depends_only_on_the_removed_text(tmp_path):
    lines = ["Great film!", f"Intro. {SENTENCE}", "The side effects were mild and passed."]

    def get_stored_identity(removed_fingerprints):
        """Compute the identity under which stages of cache format 1 are stored."""
        digest = hashlib.sha256(b"".join(line.encode() + b"\xff" for line in lines)).hexdigest()
        return hashlib.sha256(json.dumps([[], [digest], removed_fingerprints]).encode()).hexdigest()

    def get_identity(*evaluation_texts):
        return read_corpus(tmp_path, lines, evaluation_texts).identity

    assert get_identity("Absent.") == get_stored_identity([])
    fingerprint = int.from_bytes(hashlib.blake2b(b"greatfilm", digest_size=8).digest())
    assert get_identity("great film") == get_stored_identity([fingerprint])
    fingerprint = int.from_bytes(hashlib.blake2b(b"thesideeffectsweremildandpassed", digest_size=8).digest())
    assert get_identity(f"We ran a trial. {lines[2]}") == get_stored_identity([fingerprint])
    assert get_identity(SENTENCE) == get_identity(SENTENCE.upper(), "Absent.") != get_identity("Absent.")
    assert get_identity(SENTENCE) != get_identity(SENTENCE[8:])


def test_cached_matches_need_no_index(tmp_path, monkeypatch):
    read_corpus(tmp_path, [SENTENCE, "Clean text."], [SENTENCE])
    monkeypatch.setattr(decontamination, "_Patterns", lambda _: pytest.fail("the index was rebuilt"))
    config = load_config(None, [f"domain.exclude={tmp_path / 'excluded.jsonl'}"])
    inputs = Inputs(config, FileCache(tmp_path))
    files = inputs.read_files([str(tmp_path / "corpus.txt")], "", ["text"], "")
    assert list(inputs.make_corpus("dapt", files=files)) == ["Clean text."]


def test_selection_excludes_more_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pool.txt").write_text(f"{SENTENCE}\nClean text.\n")
    Path("train.txt").write_text("A query.\n")
    Path("other.txt").write_text(SENTENCE)
    config = load_config(
        None, ["task.train=train.txt", "domain.files=pool.txt", "task.more_tests.a=other.txt"]
    )
    assert list(plan_selection(config, Path("out.jsonl")).stages[-1].arguments.corpus) == ["Clean text."]


def test_unlabelled_pairs_with_blank_cells_stay_aligned(tmp_path):
    rows = [("first", ""), ("second", f"Intro. {SENTENCE}"), (SENTENCE, "third"), ("fourth", "fifth")]
    path = write_jsonl(
        tmp_path / "pairs.jsonl", [{"a": first_text, "b": second_text} for first_text, second_text in rows]
    )
    file = FileCache(tmp_path).read_corpus_file(
        path, ["a", "b"], "", None, None, NgramIndex(lambda: [SENTENCE])
    )
    assert list(iterate_unlabelled_rows(Corpus(files=[file]), 2)) == [rows[0], ("second", "Intro."), rows[3]]


def test_questions_about_an_evaluation_passage_are_removed_however_many_there_are(tmp_path):
    columns = ["passage", "question", "options"]
    rows = [
        (passage, f"Question {index}?", "yes\nno") for passage in (SENTENCE, KOREAN) for index in range(8)
    ]
    path = write_jsonl(tmp_path / "questions.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])
    file = FileCache(tmp_path).read_corpus_file(path, columns, "", None, None, NgramIndex(lambda: [SENTENCE]))
    assert list(iterate_unlabelled_rows(Corpus(files=[file]), 3)) == rows[8:]


def make_split(*rows):
    return Split(Path("rows"), list(rows), ["a"] * len(rows), list(range(len(rows))))


@pytest.mark.parametrize("extra_row_count", [0, 10])
def test_split_overlap_counts_near_copies(extra_row_count):
    extra_rows = [(f"row {index}",) for index in range(extra_row_count)]
    train = make_split((SENTENCE,), (KOREAN,), ("Great film.",), *extra_rows)
    unrelated_text = "The weather in the mountains stayed cold and wet for the rest of that long summer."
    test = make_split(
        (SENTENCE[:-1],),
        (f"12 {SENTENCE}",),
        (unicodedata.normalize("NFD", KOREAN),),
        ("Great film",),
        (f"{SENTENCE} {unrelated_text}",),
        (unrelated_text,),
    )
    assert test.find_overlaps(train) == [True, True, True, True, False, False]


def test_new_question_about_a_training_passage_is_not_an_overlap():
    train = make_split(("What lowered it?", SENTENCE), ("Who?", "Ann left."))
    test = make_split(("what lowered it", SENTENCE), ("By how much?", SENTENCE), ("Who?", "Bo left."))
    assert test.find_overlaps(train) == [True, False, False]


def test_pool_duplicates_differ_only_in_case_and_spacing(tmp_path):
    distinct_texts = ["Give 2.5 ml.", "Give 25 ml.", "x < 3", "x > 3", "CD4+ cells", "CD4- cells"]
    corpus = read_corpus(tmp_path, [*distinct_texts, "GIVE  25 ml."], ["Absent."])
    assert write_pool(corpus, tmp_path) == {"texts": 6, "duplicates": 1}
    pool = Pool(tmp_path, excluded_texts=["cd4+  cells"])
    assert list(pool.read_texts(pool.rows)) == distinct_texts[:4]
    assert has_punctuation_variants(corpus)
    assert not has_punctuation_variants(Corpus(["Give 25 ml.", "GIVE  25 ml.", "x < 3"]))


def test_punctuation_variants_are_found_across_chunks(monkeypatch):
    monkeypatch.setattr("lit_adapt.datasets.pool._CHUNK_SIZE", 2)
    texts = [f"Text {index}" for index in range(50)]
    assert not has_punctuation_variants(Corpus([*texts, "TEXT 3"]))
    assert has_punctuation_variants(Corpus([*texts, "Text 3!"]))


def test_pool_excludes_sentences_of_the_task_texts(tmp_path):
    write_pool(read_corpus(tmp_path, [COMMON_PHRASE, "Clean text."], ["Absent."]), tmp_path)
    pool = Pool(tmp_path, excluded_texts=[f"We ran a trial. {COMMON_PHRASE}. More is needed."])
    assert list(pool.read_texts(pool.rows)) == ["Clean text."]
