"""Every layout of multiple-choice questions gives the same split."""

import json

import pytest

from lit_adapt import UserError
from lit_adapt.datasets.choices import read_choice_split
from lit_adapt.formats.choices import CHOICE_COLUMNS

TURNS = ["M: Tea?", "W: Soup, please."]
PASSAGE = "\n".join(TURNS)
QUESTIONS = [("What does she want?", ["tea", "bread", "soup"], 2), ("Who asks?", ["He", "She"], 0)]
EXPECTED_TEXTS = [(PASSAGE, question, "\n".join(options)) for question, options, _ in QUESTIONS]
RACE_PASSAGE = {
    "article": PASSAGE,
    "questions": [question for question, _, _ in QUESTIONS],
    "options": [options for _, options, _ in QUESTIONS],
    "answers": ["C", "A"],
}


def make_table(header, first_cells, second_cells):
    rows = [f'"{PASSAGE}",What does she want?,{first_cells}', f'"{PASSAGE}",Who asks?,{second_cells}']
    return "\n".join([f"context,question,{header}", *rows])


def read_content(tmp_path, name, content, columns=CHOICE_COLUMNS, answer_format=None):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return read_choice_split(tmp_path / name, columns, "answer", answer_format)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "c3.json",
            [
                [
                    TURNS,
                    [
                        {"question": question, "choice": options, "answer": options[index]}
                        for question, options, index in QUESTIONS
                    ],
                    "1-2",
                ]
            ],
        ),
        ("race.txt", RACE_PASSAGE),
        (
            "rows.json",
            [
                {"passage": PASSAGE, "question": question, "choices": {"text": options}, "label": index}
                for question, options, index in QUESTIONS
            ],
        ),
        ("letters.csv", make_table("A,B,C,id,answer", "tea,bread,soup,1,c", "He,She,,1,(A)")),
        ("numbers.csv", make_table("Option 2,Option 1,Option 3,answer", "bread,tea,soup,3.0", "She,He,,1")),
        ("lists.csv", make_table("options,answer", "\"['tea', 'bread', 'soup']\",soup", "['He' 'She'], He")),
    ],
)
def test_layouts_give_the_same_questions(tmp_path, name, content):
    split = read_content(tmp_path, name, content)
    assert (split.texts, split.labels) == (EXPECTED_TEXTS, ["C", "A"])


def test_a_directory_of_race_files_is_read_as_one_split(tmp_path):
    for name in ("1.txt", "2.txt"):
        (tmp_path / name).write_text(json.dumps(RACE_PASSAGE))
    assert read_choice_split(tmp_path, CHOICE_COLUMNS, "answer").texts == 2 * EXPECTED_TEXTS


def test_glob_names_option_columns_and_the_passage_may_be_absent(tmp_path):
    split = read_content(tmp_path, "a.csv", "q,alt_x,alt_y,answer\nWhy?,no,yes,B\n", ["", "q", "alt_*"])
    assert (split.texts, split.labels) == ([("", "Why?", "no\nyes")], ["B"])


@pytest.mark.parametrize(
    ("options", "labels_by_format"),
    [("x,y,z", {"index": "B", "number": "A"}), ("3,2,1", {"text": "C", "index": "B"})],
)
def test_ambiguous_answers_need_answer_format(tmp_path, options, labels_by_format):
    content = f"passage,question,A,B,C,answer\nText,Why?,{options},1\n"
    with pytest.raises(UserError, match=r"Set task\.answer_format"):
        read_content(tmp_path, "a.csv", content)
    for answer_format, label in labels_by_format.items():
        assert read_content(tmp_path, "a.csv", content, answer_format=answer_format).labels == [label]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            make_table("A,B,C,answer", "x,y,z,A", "x,y,,C"),
            "line 4: the answer 'C' is not the letter",
        ),
        ("a.csv", make_table("A,B,C,answer", "x,y,z,A", "x,y,z,"), "line 4: the answer ''"),
        ("a.csv", make_table("A,B,C,answer", "x,,z,A", "x,y,z,A"), "line 2: option B is empty"),
        ("a.csv", make_table("A,B,answer", "x,y,A", "x,,A"), "line 4: a question needs 2 to 26 options"),
        ("a.csv", make_table("first,second,answer", "x,y,A", "x,y,A"), "no column 'options'.* glob"),
        ("a.csv", make_table("A,B,gold", "x,y,A", "x,y,A"), r"no column 'answer'.* task\.label"),
        ("a.csv", "body,question,A,B,answer\nText,Why?,x,y,A\n", "no column 'passage'.* may be empty"),
        ("a.csv", "passage,question,A,B,answer\n", "empty"),
        ("a.json", RACE_PASSAGE | {"answers": ["A"]}, "one entry per item"),
        ("a.json", RACE_PASSAGE | {"options": [["x", "y", "z"], ["x"]]}, "question 2: a question needs"),
        ("a.txt", "Some prose.\n", "has no questions"),
    ],
)
def test_invalid_question_is_rejected_with_its_location(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_content(tmp_path, name, content)
