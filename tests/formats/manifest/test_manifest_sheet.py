import csv
import gzip

import numpy as np
import pytest

from jax_loader._base.errors import LoaderError, RecordError
from jax_loader._formats.manifest import csv_table as manifest_cells
from jax_loader._formats.manifest.reader import read_manifest
from tests.formats.tables import records

CLEAN = 'file_name,weight,note\na.jpg,1.5,"café, ""hot"""\nb.jpg,1234.25,x\nc.jpg,-3,\n'
EXPECTED = [
    {"file_name": "a.jpg", "weight": 1.5, "note": 'café, "hot"'},
    {"file_name": "b.jpg", "weight": 1234.25, "note": "x"},
    {"file_name": "c.jpg", "weight": -3, "note": ""},
]
GERMAN = 'file_name;weight;note\na.jpg;1,5;"café, ""hot"""\nb.jpg;1.234,25;x\nc.jpg;-3;\n'
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": GERMAN.replace(";", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "csv.writer on Windows": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN[:-1],
    "semicolons and decimal commas": GERMAN,
    "spaces between thousands": GERMAN.replace("1.234", "1\u00a0234"),
    "commas between thousands": CLEAN.replace("1234.25", '"1,234.25"'),
    "typographic minus": CLEAN.replace("-3", "\u22123"),
    "exponent": CLEAN.replace("1.5", "15E-1"),
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n,,\n  \nb") + ",,\n\n",
    "title": "My photos\n" + CLEAN,
    "padded title": "My photos, 2024;;\n;;\n" + GERMAN,
    "export details": "Exported,2024-01-15\nBy,me\n\n" + CLEAN,
    "comments": "# Exported, today\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "header case and spaces": CLEAN.replace("file_name,weight", " File Name , WEIGHT "),
    "space after separators": CLEAN.replace(",1", ", 1").replace(',"', ', "'),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "short row": CLEAN.replace("-3,", "-3"),
}


@pytest.fixture
def sheet(tmp_path):
    def read(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path / name, **options)

    return read


def first_column(source):
    return [next(iter(record.values())) for record in records(source)]


@pytest.mark.parametrize("name", SAVED)
def test_reads_like_the_clean_file(sheet, name):
    assert records(sheet(SAVED[name])) == EXPECTED


@pytest.mark.parametrize("dialect", ["excel", "excel-tab", "unix"])
def test_what_the_csv_module_writes(tmp_path, dialect, monkeypatch):
    monkeypatch.setattr(manifest_cells, "_CHUNK_CELLS", 4)
    texts = ["two\r\nlines", 'a "b"', "a,b;c\td", "x" * 200_000, "last"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, dialect).writerows([("n", "text"), *enumerate(texts)])
    assert records(read_manifest(tmp_path)) == [{"n": n, "text": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        ("1 -2 +3", [1, -2, 3], np.int64),
        ("1 2.5 inf NaN", [1, 2.5, np.inf, "nan"], np.float64),
        ("1 n/a - NULL", [1, None, None, None], np.int64),
        ("TRUE false NA", [True, False, None], np.bool_),
        ("1,234 0,5", [1.234, 0.5], np.float64),
        ("1,234 1,234,567", [1234, 1234567], None),
        ("9007199254740993 1", [9007199254740993, 1], np.int64),
        ("12 007", ["12", "007"], None),
        ("1 9999999999999999999", ["1", "9999999999999999999"], None),
        ("none cat 1984", ["none", "cat", "1984"], None),
    ],
)
def test_the_whole_column_decides_its_type(sheet, cells, expected, dtype):
    source = sheet("x\ty\n" + "".join(f"{cell}\tz\n" for cell in cells.split()), "a.tsv")
    assert first_column(source) == expected
    assert dtype is None or source[0]["x"].dtype == dtype


@pytest.mark.parametrize(
    ("content", "points", "commas"),
    [("x;y\n1,234;a\n", [1234], [1.234]), ("x;y\n1.234;a\n", [1.234], [1234]), ('x,y\n"1,5",a\n', None, [1.5])],
)
def test_an_ambiguous_number_is_not_guessed(sheet, content, points, commas):
    with pytest.raises(LoaderError, match=r"line 2: '1.\d+' in the column 'x' can be read in more than one way"):
        sheet(content)
    assert first_column(sheet(content, decimal=",")) == commas
    assert points is None or first_column(sheet(content, decimal=".")) == points


def test_another_column_can_settle_the_decimal_mark(sheet):
    assert records(sheet("x;y\n1.234;0,5\n")) == [{"x": 1234, "y": 0.5}]


def test_a_stray_word_among_numbers_spoils_its_row(sheet):
    content = 'x,y\n1,"two\nlines"\n#DIV/0!,b\n3,c\n'
    source = sheet(content)
    assert source[2]["x"] == 3
    with pytest.raises(RecordError, match=r"a\.csv, line 4.*'#DIV/0!' is not a number.*text=\['x'\]"):
        source[1]
    assert first_column(sheet(content, text=["X"])) == ["1", "#DIV/0!", "3"]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (",x\n0,a\n1,b\n", {}, {"column_1": 0, "x": "a"}),
        (",x,y\n0,a,b\n", {}, {"column_1": 0, "x": "a", "y": "b"}),
        ("# x,y\n1,2\n", {}, {"x": 1, "y": 2}),
        ("# of legs,kind\nfour,cat\n", {"header": 1}, {"#_of_legs": "four", "kind": "cat"}),
        ("X,x\n1,2\n", {}, {"X": 1, "x": 2}),
        ("land,2020,2021\nfr,1,5\n", {}, {"land": "fr", "2020": 1, "2021": 5}),
        ("tags\na;b\nc;d\ng\ne;f\n", {}, {"tags": "a;b"}),
        ("a.jpg,3\n", {"header": ["path", "n"]}, {"path": "a.jpg", "n": 3}),
        ("Made by,me\nx,y\n1,2\n", {"header": 2}, {"x": 1, "y": 2}),
        ("Animals\nKind\ncat\n", {"label": "kind"}, {"kind": 0}),
        ("x y\n1 2\n", {"delimiter": " "}, {"x": 1, "y": 2}),
        ("x\né\n".encode("cp1252"), {"encoding": "cp1252"}, {"x": "é"}),
        ('x\ty\n"Hi" she said\t1\n', {}, {"x": '"Hi" she said', "y": 1}),
        ("word,count\na,1\nb,2\ntotal,7\n", {}, {"word": "a", "count": 1}),
    ],
)
def test_first_record(sheet, content, options, expected):
    assert records(sheet(content, **options))[0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "has a header but no rows"),
        ("a.jpg,3\nb.jpg,4\n", r"line 1: this should be the header, but it has the number 3.*header=\["),
        ("a.jpg,cat\nb.png,dog\nc.jpg,cat\n", r"line 1: this should be the header, but 'a.jpg' is a file name"),
        ("x,y\n1,2\n1,2\n3,4,5\n", "line 4: the row has 3 cells, but the header has 2"),
        ("x,y\nr,a,b\ns,c,d\n", "whether the header is line 1 or line 2"),
        ('x,y\n1,"open\n2,b\n', "line 2: a quoted cell does not end properly"),
        ("x,x\n1,2\n", "two columns are named 'x'"),
        ("x\na\né\n".encode("cp1252"), "line 3: the byte 0xe9 is not utf-8 text"),
        (CLEAN + "Total,1232.75,\n", "line 5: this row holds the totals"),
        (f"```csv\n{CLEAN}```\n", "Markdown code fence"),
        (b"PK\x03\x04....", r"\.xlsx workbook"),
    ],
)
def test_refusals_name_the_cause(sheet, content, message):
    with pytest.raises(LoaderError, match=rf"a\.csv.*{message}"):
        sheet(content)


def test_a_row_of_units_is_a_bad_record_and_the_others_stay_numbers(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("\na", "\n,kg,\na"), encoding="utf-8")
    assert read_manifest(tmp_path)[1]["weight"] == 1.5
    with pytest.raises(LoaderError, match=r"a\.csv, line 2.*'kg' is not a number"):
        read_manifest(tmp_path)[0]


def test_several_files(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,a\n")
    (tmp_path / "b.csv").write_text("Y;X\nb;2.5\n")
    source = read_manifest(tmp_path)
    assert records(source) == [{"x": 1, "y": "a"}, {"x": 2.5, "y": "b"}]
    assert source[0]["x"].dtype == np.float64
    (tmp_path / "c.csv").write_text("x\n1\n")
    with pytest.raises(LoaderError, match=r"Only one of .*a\.csv and .*c\.csv has the column 'y'"):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Question:,Answer:\nwho,me\nwhere,here\n", {"question:": ["who", "where"], "answer:": ["me", "here"]}),
        ("Question:;Answer:\nwho;me\nwhere\n", {"question:": ["who", "where"], "answer:": ["me", ""]}),
        ("Question:,Answer:\n\nwho,me\nwhere,here\n", {"question:": ["who", "where"], "answer:": ["me", "here"]}),
        ("text\nhello; world\ngood; day\n", {"text": ["hello; world", "good; day"]}),
        ("text\n\nhello | world\ngood | day\n", {"text": ["hello | world", "good | day"]}),
        ("text\n1;5\n3;4\n", {"text": ["1;5", "3;4"]}),
        ("My photos\nname;size\na;1\nb;2\n", {"name": ["a", "b"], "size": [1, 2]}),
        ("My photos\n\nname;kind\na;x\nb;y\n", {"name": ["a", "b"], "kind": ["x", "y"]}),
        ("id,n\n007,1\na7,2\n", {"id": ["007", "a7"], "n": [1, 2]}),
    ],
)
def test_a_reading_that_the_file_settles_needs_no_word(sheet, content, expected):
    found = records(sheet(content))
    assert {name: [record[name] for record in found] for name in found[0]} == expected


@pytest.mark.parametrize("options", [{"text": ["text"]}, {"header": 1}])
def test_naming_a_lone_column_keeps_its_cells_whole(sheet, options):
    assert first_column(sheet("text\nhello;world\ngood;day\n", **options)) == ["hello;world", "good;day"]


@pytest.mark.parametrize(
    ("content", "by_line"),
    [
        ("tags\na;b\nc;d\n", [{"tags": "a;b"}, {"a": "c", "b": "d"}]),
        (
            "# of legs,kind\nfour,cat\ntwo,emu\n",
            [{"#_of_legs": "four", "kind": "cat"}, {"four": "two", "cat": "emu"}],
        ),
        ("Question:,Answer\nwho,me\nhow,so\n", [{"question:": "who", "answer": "me"}, {"who": "how", "me": "so"}]),
        ("Made by:,me\nx,y\n1,2\n", [{"made_by:": "x", "me": "y"}, {"x": 1, "y": 2}]),
        ("Photos,,\nx,y,z\na,b,c\n", [{"photos": "x", "column_2": "y", "column_3": "z"}, dict(x="a", y="b", z="c")]),  # noqa: C408
    ],
)
def test_a_doubtful_header_is_refused_until_an_argument_settles_it(sheet, content, by_line):
    for line, expected in enumerate(by_line, 1):
        assert records(sheet(content, header=line))[0] == expected
    with pytest.raises(LoaderError, match=r"a\.csv: the header may be line 1 or line 2.*header=1 or header=2"):
        sheet(content)


def test_unquoted_sentences_are_not_taken_for_a_table_under_a_title(sheet):
    content = "text\nhello, world\ngood, day\n"
    with pytest.raises(LoaderError, match=r"line 1 or line 2.*delimiter='\\t'"):
        sheet(content)
    assert first_column(sheet(content, delimiter="\t")) == ["hello, world", "good, day"]


TOKENS = ["He", '"', "Paris", '"', "said"]


@pytest.mark.parametrize("row", ["{0}\tO", "O\t{0}", "{0}\t{0}", "1\t{0}\tO"])
def test_quotes_in_a_tsv_whose_lines_are_whole_rows_are_characters(sheet, row):
    header = "\t".join("abc"[: row.count("\t") + 1])
    found = records(sheet("\n".join([header, *map(row.format, TOKENS), ""]), "a.tsv"))
    assert ["\t".join(map(str, record.values())) for record in found] == list(map(row.format, TOKENS))


@pytest.mark.parametrize("rest", [",tag", ""])
def test_quoting_settles_it_elsewhere(sheet, rest):
    content = "".join(f"{token}{rest}\n" for token in ["token", *TOKENS])
    with pytest.raises(LoaderError, match=r"quotes join some lines.*quoting=False"):
        sheet(content)
    assert first_column(sheet(content, quoting=False)) == TOKENS
    assert len(sheet(content, quoting=True)) == len(sheet(content.replace(",", "\t"), "a.tsv", quoting=True)) == 3
