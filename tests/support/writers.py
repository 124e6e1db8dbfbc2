"""Writers of labelled rows, one for each supported file format."""

import csv
import json
from functools import partial

import pyarrow
import pyarrow.parquet
import xlsxwriter

from lit_adapt.datasets.split_files import read_split
from lit_adapt.formats.streams import open_file

HEADER = ("text", "label")


def read_rows(path, text=("text",), label="label", *task_type):
    split = read_split(path, text, label, *task_type)
    return [(*texts, label) for texts, label in zip(split.texts, split.labels, strict=True)]


def save_delimited(path, rows, **dialect):
    with open_file(path, "wt", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([HEADER, *rows])


def save_json(path, rows, **options):
    with open_file(path, "wt", encoding="utf-8") as file:
        json.dump([dict(zip(HEADER, row, strict=True)) for row in rows], file, **options)


def save_json_lines(path, rows):
    with open_file(path, "wt", encoding="utf-8") as file:
        file.writelines(
            json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) + "\n" for row in rows
        )


def save_sheets(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)


def save_parquet(path, rows):
    table = pyarrow.table(list(map(list, zip(*rows, strict=True))), names=HEADER)
    pyarrow.parquet.write_table(table, path, row_group_size=3)


def save_fasttext(path, rows):
    with open_file(path, "wt", encoding="utf-8") as file:
        file.writelines(f"__label__{label} {text}\n" for text, label in rows)


def save_class_directories(path, rows):
    for index, (text, label) in enumerate(rows):
        (path / label).mkdir(parents=True, exist_ok=True)
        (path / label / f"{index:03}.txt").write_text(text + "\n", encoding="utf-8")


LOSSLESS_WRITERS = {
    "a.csv": save_delimited,
    "semicolons.csv.gz": partial(save_delimited, delimiter=";"),
    "tabs.csv.zst": partial(save_delimited, delimiter="\t"),
    "single.csv": partial(save_delimited, quotechar="'", quoting=csv.QUOTE_ALL),
    "quoted.tsv": partial(save_delimited, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.json": save_json,
    "indented.json.bz2": partial(save_json, indent=1, ensure_ascii=False),
    "a.jsonl.xz": save_json_lines,
    "json.txt": save_json_lines,
    "a.xlsx": lambda path, rows: save_sheets(path, rows=[HEADER, *rows]),
    "a.parquet": save_parquet,
}
"""By file name. These formats can store any text, line breaks and tabs included."""

WRITERS = LOSSLESS_WRITERS | {
    "a.tsv": partial(save_delimited, delimiter="\t"),
    "tabs.txt": partial(save_delimited, delimiter="\t"),
    "fasttext.txt": save_fasttext,
    "directory": save_class_directories,
}
