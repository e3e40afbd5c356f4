import csv
import datetime
import io
import itertools

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from wardround.data import table_io as tables
from wardround.data.table_io import read_table, write_table
from wardround.errors import DataError

HEADER = ["id", "label", "note"]
ROWS = [["007", "None", 'Température 39, said "tired"; home'], ["7", "NA", "two\nlines"], ["NA", "null", ""]]


def format_csv(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (format_csv(), [2, 3, 4]),
        (format_csv(delimiter=";"), [2, 3, 4]),
        (format_csv(delimiter="\t"), [2, 3, 4]),
        (format_csv(delimiter="|", quoting=csv.QUOTE_ALL), [2, 3, 4]),
        (format_csv(lineterminator="\r", quoting=csv.QUOTE_ALL), [2, 3, 4]),
        ("\ufeff" + format_csv(), [2, 3, 4]),
        ("Chest export, January\n\n" + format_csv(delimiter=";"), [4, 5, 6]),
        ("Chest export,,\n,,\n" + format_csv(), [4, 5, 6]),
        (format_csv([HEADER, ROWS[0], [], ["", "", ""], *ROWS[1:], []]), [2, 5, 6]),
        (format_csv([HEADER, ROWS[0], HEADER, *ROWS[1:]]), [2, 4, 5]),
        (format_csv([[f" {cell}\xa0" for cell in row] + [""] for row in (HEADER, *ROWS)]), [2, 3, 4]),
    ],
)
def test_read_table_reads_csv_dialects_with_spreadsheet_row_numbers(tmp_path, text, numbers):
    (tmp_path / "t.csv").write_bytes(text.encode())
    table = read_table(tmp_path / "t.csv")
    assert (list(table.columns), table.to_numpy().tolist(), list(table.index)) == (HEADER, ROWS, numbers)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.csv",
            "метка,текст\nпневмония,кашель и температура".encode("cp1251"),
            "not UTF-8 or Windows-1252 text: row [12].*CSV UTF-8",
        ),
        ("t.csv", bytes(range(256)), "row 1 has the byte 0x00"),
        ("t.csv", b"label,note\n" + b"Normal,clear lungs\n" * 9 + b"Normal,co\0ugh", "row 11 has the byte 0x00"),
        ("t.csv", b'a,b\n1,2\n3,"open\n5,6\n', "from row 3.*quotation mark"),
        ("t.csv", b"a,b\n1,2\n3,cough, fever\n5,6\n", "more cells.*row 3"),
        ("t.csv", b'label,note\nx,"open\ny,well\nx,height 5"\ny,well\n', "row 2 that contains other rows"),
        ("t.csv", b'label, note\nx, "open\ny, well\nx, height 5"\ny, well\n', "row 2 that contains other rows"),
        ("t.csv", b'label,note\nx, "open\ny, well\nx, height 5"\ny, well\n', "row 2 that contains other rows"),
        ("t.csv", b"label,note\nx,caf\xe9\ny,\x81\n", "row 3 has the byte 0x81"),
        ("t.csv", b"label,note\nx,caf\xc3\xa9 39\xb0C\n", "mixes encodings: row 2 .* row 2 "),
        ("t.csv", b"\xef\xbb\xbflabel,note\nx,caf\xe9\n", "mixes encodings: row 1 .* row 2 "),
        ("t.csv", b"Notes\nlabel;note\nx;well\n", "two possible headers: row 1 and row 2"),
        ("t.csv", b"Patient,,Image\nmrn,label,path\n1,x,a.png\n", "two possible headers: row 1 and row 2"),
        ("t.csv", b"\n\n", "empty"),
        ("t.xlsx", b"a,b", "cannot be read"),
        ("t.parquet", b"a,b", "cannot be read"),
        ("t.xls", b"", "Save it as XLSX"),
    ],
)
def test_read_table_rejects_invalid_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path / name)


def test_read_table_joins_list_cells_and_accepts_binary_columns(tmp_path):
    frame = pd.DataFrame({"label": [["Mass", "Edema"], ["Mass"], []], "thumbnail": b"\x89PNG\xff"})
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        assert read_table(data)["label"].tolist() == ["Mass|Edema", "Mass", ""]


def test_read_table_formats_typed_cells_like_csv(tmp_path):
    frame = pd.DataFrame(
        {
            "grade": [1.0, np.nan],
            "id": ["007", "NA"],
            "dose": [0.1, 2.5],
            "day": [datetime.datetime(2024, 2, 1), None],
        }
    )
    downcast_frame = frame.astype({"dose": "float32", "grade": "float32", "id": "category"})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    downcast_frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, downcast_frame, frame.set_index("grade"), tmp_path / "t.xlsx", tmp_path / "t.parquet"):
        assert read_table(data).to_numpy().tolist() == [["1", "007", "0.1", "2024-02-01"], ["", "NA", "2.5", ""]]


def test_read_table_applies_workbook_number_formats(tmp_path, capsys):
    path = write_workbook(tmp_path / "t.xlsx", cover=[["Exported today"]], data=[["Title"], [], ["id", "dx"], [7, "a"]])
    workbook = openpyxl.load_workbook(path)
    workbook["data"]["A4"].number_format = "000"
    workbook.save(path)
    assert read_table(path).to_dict("index") == {4: {"id": "007", "dx": "a"}}
    assert "sheet 'data'" in capsys.readouterr().err


def test_read_table_warns_about_short_rows(write_csv, capsys):
    assert read_table(write_csv("id,dx,note", "1,a", "2,b,c"))["note"].tolist() == ["", "c"]
    assert "fewer cells than its header in row 2" in capsys.readouterr().err


def test_read_table_keeps_empty_values_of_a_single_column(tmp_path):
    write_table(pd.DataFrame({"note": ["cough, fever", "", "well"]}), tmp_path / "t.csv")
    assert read_table(tmp_path / "t.csv")["note"].tolist() == ["cough, fever", "", "well"]


def test_write_table_escapes_formulas_but_not_numbers(tmp_path):
    texts = ["=1+1", "+cmd", "-ve", "@SUM(A1)", "\t=1", "a\r=1", "-1", "0.5", "-1e-3", "plain"]
    frame = pd.DataFrame({"=head": texts, "p": -0.5})
    write_table(frame, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        first_column, second_column = zip(*csv.reader(file), strict=True)
    assert first_column == (
        "'=head",
        "'=1+1",
        "'+cmd",
        "'-ve",
        "'@SUM(A1)",
        "'\t=1",
        "a\r=1",
        "-1",
        "0.5",
        "-1e-3",
        "plain",
    )
    assert set(second_column) == {"p", "-0.5"}
    assert frame["=head"].tolist() == texts


def test_write_table_round_trips(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(100):
        cells = ["".join(rng.choice(list("ab,;|\t\n\"'=- é7"), rng.integers(8))).strip() for _ in range(24)]
        frame = pd.DataFrame({"id": list("12345678"), "x": cells[:8], "y": cells[8:16], "z": cells[16:]})
        write_table(frame, tmp_path / "t.csv")
        assert read_table(tmp_path / "t.csv").to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-8", "cp1252"])
@pytest.mark.parametrize("note", ["café", "5 µg", "39°C", "niño", "très à côté", "Größe – “ok” ±5 €", "høyre", "2 cm³"])
@pytest.mark.parametrize("plain_rows", [0, 300])
def test_read_table_decodes_supported_encodings(tmp_path, encoding, note, plain_rows):
    rows = [*[["1", "Normal", "clear lungs"]] * plain_rows, ["2", "Other", note]]
    excel = "\t" if encoding == "utf-16" else ","  # Excel's "Unicode Text" format
    (tmp_path / "t.txt").write_bytes(format_csv([HEADER, *rows], delimiter=excel).encode(encoding))
    assert read_table(tmp_path / "t.txt").to_numpy().tolist() == rows


@pytest.mark.parametrize(
    ("note", "encoding"),
    [
        ("zapalenie płuc, gorączka", "cp1250"),
        ("suchý kašel", "cp1250"),
        ("öksürük ve ateş", "cp1254"),
        ("akciğer", "cp1254"),
        ("норма", "cp1251"),
        ("πνευμονία", "cp1253"),
        ("右下肺炎，咳嗽发热三天，双肺纹理增粗，未见胸腔积液，心影不大，管理", "gbk"),
    ],
)
def test_read_table_rejects_other_code_pages(tmp_path, note, encoding):
    rows = [HEADER, *[["1", "Normal", "clear lungs"]] * 300, ["2", "Other", note]]
    (tmp_path / "t.csv").write_bytes(format_csv(rows).encode(encoding))
    with pytest.raises(DataError, match=r"row 302.*CSV UTF-8"):
        read_table(tmp_path / "t.csv")


def test_read_table_rejects_mixed_encodings(tmp_path):
    (tmp_path / "t.csv").write_bytes(format_csv().encode() + "8,None,39°C\r\n".encode("cp1252"))
    with pytest.raises(
        DataError, match="row 2 has UTF-8 text, but row 5 has the byte 0xB0"
    ):  # line 6: one note has two lines
        read_table(tmp_path / "t.csv")


def test_read_table_logs_the_windows_1252_characters(tmp_path, capsys):
    (tmp_path / "t.csv").write_bytes(format_csv([HEADER, ["1", "zapalenie płuc", "kaszel"]]).encode("cp1250"))
    read_table(tmp_path / "t.csv")
    assert "Windows-1252, with the characters ³." in capsys.readouterr().err


def test_read_table_decodes_each_row_independently_or_rejects_the_table(tmp_path):
    expected_notes = {
        b"clear": "clear",
        b"caf\xe9": "café",
        b"39\xb0C": "39°C",
        b"na\xc3\xafve": "naïve",  # also valid Windows-1252
        b"\xc3\xa9": "é",
    }
    utf_8, windows_1252 = {b"na\xc3\xafve", b"\xc3\xa9"}, {b"caf\xe9", b"39\xb0C"}
    for notes in itertools.product(expected_notes, repeat=2):
        (tmp_path / "t.csv").write_bytes(b"label,note\n" + b"".join(b"Normal,%s\n" % note for note in notes))
        if utf_8.intersection(notes) and windows_1252.intersection(notes):
            with pytest.raises(DataError, match="mixes encodings"):
                read_table(tmp_path / "t.csv")
        else:
            assert read_table(tmp_path / "t.csv")["note"].tolist() == [expected_notes[note] for note in notes]


def test_read_table_accepts_multiline_prose_with_one_comma_per_line(write_csv):
    path = write_csv("label,note", 'x,"Problems:', "y, stable", 'x, resolved"', "y,well")
    assert read_table(path)["label"].tolist() == ["x", "y"]


@given(st.lists(st.sampled_from(["é", "→", "肺炎", "PNA", "€", "Ödem", "☃", "±§¶", "<#>|~^", "кашель"]), min_size=1))
@example(["PNA", "肺炎", "肺炎", "肺炎"])
@example(["é", "→", "é", "é"])
def test_read_table_decodes_valid_utf_8_as_utf_8(tmp_path_factory, words):
    path = tmp_path_factory.mktemp("odd") / "t.csv"
    path.write_bytes(format_csv([["image", "label", "note"], ["0.png", "B", " ".join(words)]]).encode())
    assert read_table(path)["note"].tolist() == [" ".join(words)]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_read_table_limits_the_uncompressed_size(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"t.{suffix}"
    getattr(pd.DataFrame({"a": ["same"] * 3000, "b": "again"}), f"to_{suffix.replace('xlsx', 'excel')}")(path)
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 40_000)
    with pytest.raises(DataError, match="the limit for a table"):
        read_table(path)


def test_read_table_removes_soft_hyphens():
    assert read_table(pd.DataFrame({"note": ["pneu\xadmonia"]}))["note"].tolist() == ["pneumonia"]


@pytest.mark.parametrize("name", ["note", "history"])
@pytest.mark.parametrize("note", ["fever; cough; rash", "fever, cough", "fever|cough", "fever\tcough"])
def test_read_table_does_not_split_a_single_column(write_csv, name, note):
    assert read_table(write_csv(name, note, note, "well"), [name]).to_dict("list") == {name: [note, note, "well"]}


def test_read_table_takes_the_delimiter_from_the_header(write_csv):
    lines = ["label;note", *["x;fever, cough, rash, pain"] * 5]
    assert read_table(write_csv(*lines))["note"].tolist() == ["fever, cough, rash, pain"] * 5


def test_read_table_finds_a_header_of_given_names_below_a_title(write_csv):
    path = write_csv("Export, January", "Bild;Befund", "a.png;x")
    assert read_table(path, ["bild"]).to_dict("index") == {3: {"Bild": "a.png", "Befund": "x"}}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_read_table_reads_each_row_independently_or_rejects_the_table(tmp_path, suffix):
    rng = np.random.default_rng(0)
    cells = ["a", "7", "a;b;c;d", "a|b|c", "a\tb", "a, b", "é", "note", "two\nlines", "", ""]

    def read_rows(rows, delimiter):
        path = tmp_path / f"t.{suffix}"
        if suffix == "xlsx":
            write_workbook(path, records=rows, other=[["label", "patient"], ["x", "y"]])
        else:
            path.write_text(format_csv(rows, delimiter=delimiter), encoding="utf-8", newline="")
        try:
            frame = read_table(path)
        except DataError:
            return None
        return [list(frame.columns), *frame.to_numpy().tolist()]

    compared_count = 0
    for _ in range(300 if suffix == "csv" else 40):
        header = ["note", "label", "age"][: rng.integers(1, 4)]
        rows = [["Export"], header][rng.integers(2) :]
        rows += [rng.choice(cells, len(header)).tolist() for _ in range(rng.integers(1, 4))]
        added_rows = [rng.choice(cells, rng.integers(1, len(header) + 2)).tolist() for _ in range(rng.integers(1, 6))]
        delimiter = str(rng.choice(list(",;\t")))
        original_result, extended_result = read_rows(rows, delimiter), read_rows(rows + added_rows, delimiter)
        if original_result and extended_result:
            assert extended_result[: len(original_result)] == original_result
            compared_count += 1
    assert compared_count >= 10


def test_read_table_applies_a_merged_cell_to_each_of_its_rows(tmp_path):
    rows = [["Export"], ["image", "patient"], ["a", "P0"], ["b"], ["c", "P1"], [], ["d"]]
    workbook = openpyxl.load_workbook(write_workbook(tmp_path / "t.xlsx", records=rows))
    for cell_range in ("A1:B1", "B3:B4", "A5:A6", "B5:B6"):
        workbook["records"].merge_cells(cell_range)
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx")["patient"].to_dict() == {3: "P0", 4: "P0", 5: "P1", 7: ""}


def test_read_table_rejects_a_formula_without_a_stored_value(tmp_path):
    with pytest.raises(DataError, match="formula without a stored value in cell B2"):
        read_table(write_workbook(tmp_path / "t.xlsx", records=[["image", "label"], ["a", "=1+0"]]))


def test_read_table_keeps_integer_ids_beside_a_blank_and_exposes_rounded_ones(tmp_path):
    assert read_table(pd.DataFrame({"id": [7, None, 2**53 + 1]}))["id"].tolist() == ["7", "", "9.007199254740992E+15"]
    pd.DataFrame({"id": pd.array([7, None, 2**53 + 1], dtype="Int64")}).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet")["id"].tolist() == ["7", "", "9007199254740993"]
