import datetime
import unicodedata
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from input_files import FORMATS, assert_rejected, create_workbook, write_table

from pytest_leakage import ProbeSet
from pytest_leakage.data.labels import resolve_attribute

CLEAN_CSV = "file,race\nimg/a.jpg,Métis\nimg/b.jpg,East Asian\n"
ROWS = [("img/a.jpg", "Métis"), ("img/b.jpg", "East Asian")]


def write_file(directory, content, name="labels.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def read_rows(path):
    probe_set = ProbeSet.from_table(path)
    names = [item.relative_to(path.parent).as_posix() for item in probe_set.items]
    return list(zip(names, *probe_set.labels.values(), strict=True))


CSV_VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "separator line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "BOM": CLEAN_CSV.encode("utf-8-sig"),
    "UTF-16": CLEAN_CSV.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN_CSV).encode("utf-16-be"),
    "UTF-32": CLEAN_CSV.encode("utf-32"),
    "UTF-32 big-endian": ("\ufeff" + CLEAN_CSV).encode("utf-32-be"),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,\n  \n"),
    "title": "Faces; second batch, 2024\n\n" + CLEAN_CSV,
    "header case and spaces": CLEAN_CSV.replace("file,race", " File , RACE "),
    "index": ",file,race\n0,img/a.jpg,Métis\n1,img/b.jpg,East Asian",
    "index saved twice": ",Unnamed: 0,file,race\n0,0,img/a.jpg,Métis\n1,1,img/b.jpg,East Asian",
    "index reset": "index,file,race\n0,img/a.jpg,Métis\n1,img/b.jpg,East Asian",
    "backslashes": CLEAN_CSV.replace("/", "\\"),
    "quotes": '"file", "race"\n"img/a.jpg", "Métis"\n"img/b.jpg", "East Asian"',
    "trailing separators": CLEAN_CSV.replace("\n", ",,\n"),
    "joined files": CLEAN_CSV.replace("img/b", "\ufeffFile,Race\nimg/b"),
    "Markdown fence": f"Here is the table:\n\n```csv\n{CLEAN_CSV}```\n\n",
    "totals": CLEAN_CSV + "Total,2\n",
    "line break after a label": CLEAN_CSV.replace("Métis", '"Métis\n"'),
    "name and path": "file,path,race\na.jpg,img/a.jpg,Métis\nb.jpg,img/b.jpg,East Asian",
    **{
        name: CLEAN_CSV.replace("file", name) for name in ("path", "image", "filename", "File Name")
    },
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_parses_like_the_clean_file(tmp_path, content):
    path = write_file(tmp_path, content)
    assert read_rows(path) == ROWS
    assert list(ProbeSet.from_table(path).labels) == ["race"]


@pytest.mark.parametrize(
    "name", ["≥70", "\u00d7", "Nguyễn Thị", "黒人", "Māori", "Черный", "½", "É"]
)
@pytest.mark.parametrize("rows", [1, 300])
def test_non_ascii_utf8_is_decoded_as_utf8(tmp_path, name, rows):
    path = write_file(tmp_path, "file;race\n" + f"{name}.jpg;{name}\n" * rows)
    assert read_rows(path) == [(f"{name}.jpg", name)] * rows


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.encode("cp1252"), "line 2 of the table is not valid UTF-8 (byte 0xe9)"),
        (CLEAN_CSV.encode("mac-roman"), "line 2 of the table is not valid UTF-8 (byte 0x8e)"),
        (CLEAN_CSV.encode("utf-8-sig") + "c.jpg,Métis".encode("cp1252"), "line 4 of the table"),
    ],
    ids=["Windows-1252", "Mac Roman", "UTF-8 followed by Windows-1252"],
)
def test_legacy_code_page_error_names_the_line_and_the_fix(tmp_path, content, message, newline):
    path = write_file(tmp_path, content.replace(b"\n", newline.encode()))
    assert_rejected(ProbeSet.from_table, path, match=message, private="labels.csv")
    assert_rejected(
        ProbeSet.from_table, path, match='Save the file as UTF-8: in Excel, choose "CSV UTF-8"'
    )


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-32"])
def test_truncated_code_unit_error_names_the_encoding(tmp_path, encoding):
    path = write_file(tmp_path, CLEAN_CSV.encode(encoding)[:-1])
    assert_rejected(ProbeSet.from_table, path, match=f"line 3 of the table is not valid {encoding}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_lines_is_decoded_by_its_byte_order_mark(tmp_path, encoding):
    content = '{"file": "img/a.jpg", "race": "Métis"}'.encode(encoding)
    assert read_rows(write_file(tmp_path, content, "labels.jsonl")) == ROWS[:1]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_preserves_cell_values(tmp_path, suffix):
    decomposed = unicodedata.normalize("NFD", "é.jpg")
    columns = {
        "file": [decomposed, "b.jpg", "c.jpg", "d.jpg"],
        "identity": ["007", "7", "Ann", "ann"],
        "race": ["NA", "None", None, "a|b"],
        "tone": [1, None, 2, 1],
    }
    probe_set = ProbeSet.from_table(write_table(tmp_path / f"labels{suffix}", columns))
    assert [item.name for item in probe_set.items] == columns["file"]
    assert probe_set.identity == ("007", "7", "Ann", "ann")
    assert probe_set.labels == {"race": ("NA", "None", None, "a|b"), "tone": ("1", None, "2", "1")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a header row"),
        ("a.jpg,Black\n", "needs a header row"),
        ("file,race\n", "no rows"),
        (f"```\n{CLEAN_CSV}```\nAny questions?", "row 5 of the table is a Markdown fence"),
        (CLEAN_CSV.encode("utf-16-le"), "without a byte-order mark"),
        (CLEAN_CSV.encode("utf-16-be"), "without a byte-order mark"),
        ("file,identity\na.jpg,7\n", "a column for an attribute"),
        ("file,race,Race \na.jpg,x,y\n", "duplicate column name"),
        ("file,race\na.jpg,Asian, East\n", "row 2 of the table has more cells"),
        ("file,race\na.jpg,x\n,y\n", "has labels but no file"),
        ('file,race\na.jpg,"x\nb.jpg,y\n', "unclosed quote"),
        ('file,race\na.jpg,"x\nb.jpg,y\nc.jpg,z"\n', "quote on line 2"),
        ('file,race\r\na.jpg,x\r\nb.jpg,"\r\n\r\nc.jpg,"\r\n', "quote on line 3"),
        ('file,race,,\n"a.jpg,x,,\nb.jpg",y,,\n', "quote on line 2"),
        ('file;race;note\na.jpg;x;"dim\nb.jpg;y\nc.jpg;x;6"\n', "quote on line 2"),
        ('text\tsex\n"Well\tm\nI see\tf\nno more"\tm\n', "quote on line 2"),
        ("file,race\na.jpg,x\nb.jpg;y\n", "row 3 of the table has another delimiter"),
        ("file,race,sex\na.jpg,x,m\nfile,sex,race\nb.jpg,f,y\n", "in another order"),
    ],
)
def test_malformed_table_is_rejected(tmp_path, content, message):
    assert_rejected(
        ProbeSet.from_table, write_file(tmp_path, content), match=message, private="labels.csv"
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [("x.xlsx", "cannot be read"), ("x.parquet", "cannot be read"), ("x.jsonl", "line 1")],
)
def test_content_that_contradicts_the_suffix_is_rejected(tmp_path, name, message):
    assert_rejected(
        ProbeSet.from_table, write_file(tmp_path, CLEAN_CSV, name), match=message, private=name
    )


def test_missing_file_and_unsupported_suffix_are_rejected(tmp_path):
    assert_rejected(
        ProbeSet.from_table, tmp_path / "missing.csv", match="does not exist", private="missing.csv"
    )
    assert_rejected(ProbeSet.from_table, tmp_path / "old.xls", match=".xlsx", private="old.xls")


def test_paths_are_relative_to_the_table(tmp_path, monkeypatch):
    write_table(tmp_path / "data/l.csv", {"file": ["a.jpg", tmp_path / "b.jpg"], "race": "xy"})
    monkeypatch.chdir(tmp_path)
    assert ProbeSet.from_table("data/l.csv").items == (tmp_path / "data/a.jpg", tmp_path / "b.jpg")


def test_multiline_cells_are_not_reported_as_unbalanced_quotes(tmp_path):
    texts = ProbeSet.from_table(
        write_file(tmp_path, 'text,sex\n"Dear Ann, hello\nand bye",m\nHi,f')
    )
    assert texts.items == ("Dear Ann, hello\nand bye", "Hi")
    notes = write_file(tmp_path, 'file,race,note\na.jpg,x,"dim, old\nretake, soon"')
    assert read_rows(notes) == [("a.jpg", "x", "dim, old\nretake, soon")]


def test_totals_row_must_be_last_numeric_and_unique(tmp_path):
    for rows in ("sum,1\nbye,0", "hi,m\nTotal,f", "sum,1\nsum,0"):
        assert len(ProbeSet.from_table(write_file(tmp_path, f"text,sex\n{rows}"))) == 2


def test_identity_column_takes_precedence_over_its_aliases(tmp_path):
    probe_set = ProbeSet.from_table(write_file(tmp_path, "file,Person ID,race\na.jpg,007,x"))
    assert (probe_set.identity, list(probe_set.labels)) == (("007",), ["race"])
    probe_set = ProbeSet.from_table(write_file(tmp_path, "file,subject_id,identity\na.jpg,007,Ann"))
    assert (probe_set.identity, list(probe_set.labels)) == (("Ann",), ["subject_id"])


def test_xlsx_error_cell_is_missing_and_oversized_range_is_rejected(tmp_path):
    book, path = (
        create_workbook([("file", "race"), ("a.jpg", "#N/A"), ("b.jpg", "x")]),
        tmp_path / "l.xlsx",
    )
    book.save(path)
    assert read_rows(path) == [("a.jpg", None), ("b.jpg", "x")]
    book.active["XFD1048576"] = "x"
    book.save(path)
    assert_rejected(ProbeSet.from_table, path, match="cannot be read", private="limit")


@pytest.mark.parametrize("margin", [0, 2])
def test_vertically_merged_cell_labels_every_row(tmp_path, margin):
    rows = [["Faces"], ["file", "race"], ["a.jpg", "x"], ["b.jpg"], ["c.jpg", "y"], ["d.jpg"]]
    book = create_workbook([[]] * margin + [[None] * margin + row for row in rows])
    for top, left, bottom, original in np.add([(1, 1, 1, 2), (3, 2, 4, 2)], margin).tolist():
        book.active.merge_cells(None, top, left, bottom, original)
    book.save(tmp_path / "l.xlsx")
    assert ProbeSet.from_table(tmp_path / "l.xlsx").labels == {"race": ("x", "x", "y", None)}


def test_workbook_must_have_exactly_one_label_sheet(tmp_path):
    book, path = create_workbook([["Read me"]]), tmp_path / "l.xlsx"
    for row in [("file", "race"), *ROWS]:
        (book["Labels"] if "Labels" in book else book.create_sheet("Labels")).append(row)
    book.save(path)
    assert read_rows(path) == ROWS
    book.copy_worksheet(book["Labels"])
    book.save(path)
    assert_rejected(ProbeSet.from_table, path, match="2 sheets", private="Labels Copy")


def test_sheet_with_incorrect_dimension_tag_is_read_completely(tmp_path):
    create_workbook([("file", "race"), *ROWS]).save(tmp_path / "original.xlsx")
    path = tmp_path / "patched.xlsx"
    with (
        zipfile.ZipFile(tmp_path / "original.xlsx") as original,
        zipfile.ZipFile(path, "w") as patched,
    ):
        assert b"A1:B3" in original.read("xl/worksheets/sheet1.xml")
        for name in original.namelist():
            patched.writestr(name, original.read(name).replace(b"A1:B3", b"A1:B2"))
    assert read_rows(path) == ROWS


def test_range_stored_as_an_xlsx_date_is_rejected(tmp_path):
    columns = {"file": ["a.jpg", "b.jpg"], "age": [datetime.datetime(2024, 9, 3), "20-29"]}
    labels = ProbeSet.from_table(write_table(tmp_path / "l.xlsx", columns)).labels
    assert_rejected(resolve_attribute, labels, "age", match="spreadsheet", private="2024-09-03")


@pytest.mark.parametrize("names", [["Black", "White", "Indian"], ["White", "Indian", "Black"]])
def test_parquet_codes_are_decoded_by_file_metadata(tmp_path, names):
    races = ["Indian", "Black", "White"]
    columns = {"file": list("abcde"), "race": [*map(names.index, races), -1, None]}
    path = write_table(tmp_path / "l.parquet", columns, {"race": names})
    assert ProbeSet.from_table(path).labels["race"] == (*races, None, None)


def test_parquet_code_without_a_name_is_rejected(tmp_path):
    path = write_table(tmp_path / "l.parquet", {"file": ["a"], "race": [2]}, {"race": ["x", "y"]})
    assert_rejected(ProbeSet.from_table, path, match="does not name")


def test_parquet_column_types_convert_to_labels(tmp_path):
    columns = {
        "file": [1, 2, 3],
        "identity": [2**60, 2**60 + 1, None],
        "race": pa.array(["y", "x", None]).dictionary_encode(),
        "tone": [1.0, float("nan"), None],
        "box": [[1, 2], [3, 4], [5, 6]],
        "__index_level_0__": [7, 8, 9],
    }
    probe_set = ProbeSet.from_table(write_table(tmp_path / "l.parquet", columns))
    assert [item.name for item in probe_set.items] == ["1", "2", "3"]
    assert probe_set.identity == (str(2**60), str(2**60 + 1), None)
    assert probe_set.labels == {"race": ("y", "x", None), "tone": ("1", None, None)}
