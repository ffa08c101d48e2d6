"""CSV as people save it gives the clean file's result, or a message that names the cause."""

from datetime import datetime

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from saving import read, values_of

import pdd_stream as ps

TIMES = [datetime(2024, 1, 5, 10), datetime(2024, 1, 13, 15, 30), datetime(2024, 2, 1, 0, 0)]
VALUES = [[20.5, 1013.25], [-1.25, 998], [0.5, 1200]]


def text(spelling="%Y-%m-%d %H:%M:%S"):
    rows = [f"{time:{spelling}},{a},{b}\n" for time, (a, b) in zip(TIMES, VALUES, strict=True)]
    return "time,temp,load\n" + "".join(rows)


def quoted(content):
    return "".join('"' + line.replace(",", '","') + '"\n' for line in content.splitlines())


CLEAN = text()
SEMICOLONS = CLEAN.replace(",", ";")
LONG = "a,b\n" + "1,2\n" * 50_000

SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "quoted": quoted(CLEAN),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Boiler 3\n\n" + CLEAN,
    "title with a number": "Report, 2024\n" + CLEAN,
    "title with a comma": "Boiler 3, north, daily\n" + SEMICOLONS,
    "title as wide as the header": "Boiler,north,daily\n\n" + CLEAN,
    "padded titles": "Boiler 3,,\nYear,2024,\n,,\n" + CLEAN,
    "comments": "# made by logger\n# at 1 Hz\n" + CLEAN + "# end\n",
    "separator hint": "sep=;\n" + SEMICOLONS,
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "empty rows": CLEAN.replace("\n", "\n,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters on rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "capitals": CLEAN.replace("time", "Time"),
    "minus sign": CLEAN.replace("-1.25", "−1.25"),
    "ISO with zone": text("%Y-%m-%dT%H:%M:%SZ"),
    "day first": text("%d/%m/%Y %H:%M"),
    "month first": text("%m/%d/%Y %I:%M %p"),
    "points": text("%d.%m.%Y %H:%M:%S"),
    "year first": text("%Y/%m/%d %H:%M:%S.%f"),
    "month names": text("%d %B %Y %H:%M"),
}


@pytest.fixture
def opened(tmp_path):
    def open_text(content, name="data[1].csv", **options):
        (tmp_path / name).write_bytes(content.encode())
        return ps.open_table(tmp_path / name, **options)

    return open_text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVED)
def test_as_people_save_it(opened, name):
    table = opened(SAVED[name], index="time")
    values, _, index = read(table)
    assert table.feature_names == ["temp", "load"]
    assert (values.tolist(), index.tolist()) == (VALUES, TIMES)


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a;b\n1,5;1.200,25\n", "Line 2 .*'1,5'.*set decimal", {"decimal": ","}, [[1.5, 1200.25]]),
        ("1,5;2,5\n3,5;4,5\n", "set decimal", {"decimal": ","}, [[1.5, 2.5], [3.5, 4.5]]),
        ("a\n1,5\n2,5\n", "decimal to ','", {"decimal": ","}, [[1.5], [2.5]]),
        ("Boiler\n1,5\n2,5\n", "header to false", {"header": False}, [[1, 5], [2, 5]]),
        ('a,b\n"1,200",2\n', "set decimal", {"decimal": "."}, [[1200, 2]]),
        ("a;b\n980;1\n1.250;2\n", "thousands", {"decimal": ","}, [[980, 1], [1250, 2]]),
        ("0,1\n0.5,1.5\n", "set header", {"header": True}, [[0.5, 1.5]]),
        ("0,1\n0.5,1.5\n", "set header", {"header": False}, [[0, 1], [0.5, 1.5]]),
        ("t,400,410\n1,2,3\n4,5,6\n", "set header", {"header": True}, [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_an_option_settles_what_is_ambiguous(opened, content, message, options, expected):
    with pytest.raises(ps.InputError, match=message):
        values_of(opened(content))
    assert values_of(opened(content, **options)).tolist() == expected


FAULTS = {
    "word far down": (LONG + "\n3,ERR\n", "Line 50003 .*'ERR' in column 'b'"),
    "word in the first row": ("a,b\n1,ERR\n3,4\n5,6\n", "Line 2 .*'ERR'"),
    "word without a header": ("1,ERR\n3,4\n5,6\n", "Line 1 .*set header"),
    "long line far down": (LONG + "3,4,5\n1,2\n", "Line 50002 .* 2 cells .* but 3"),
    "long last line": ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 .* but 3"),
    "short line": ("a,b,c\n1,2,3\n3,4\n5,6,7\n", "Line 3 .* but 2"),
    "short first line": ("1,2\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 .* but 2"),
    "rows that grow": ("a,b\n1,2\n" + "3,4,5\n" * 9, "Line 1 .*names 2 columns"),
    "unquoted decimal commas": ("a,b\n1,5,2,5\n3,5,4,5\n", "names 2 columns"),
    "repeated header": ("a,b\n1,2\n3,4\na,b\n5,6\n", "Line 4 .*'a'"),
    "percentages": ("a,b\n1,5%\n2,7%\n", "'5%'"),
    "rounded integer": ("a,b\n1,9007199254740993\n", "cannot hold exactly"),
    "total": (CLEAN + "Total,19.75,3211.25\n", "Line 5 .*summary"),
    "open quote": ('a,b\n1,x\n2,"y\n3,z\n4,w"\n5,v\n', "Line 3 .*quote"),
    "spreadsheet error": ("a,b\n1,2\n#N/A,4\n5,6\n", "missing value .* 'a', row 1"),
}


@pytest.mark.filterwarnings("ignore::pdd_stream.runtime.errors.DataWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_never_passed_over(opened, name):
    content, message = FAULTS[name]
    with pytest.raises(ps.InputError, match=message):
        read(opened(content), 10_000)


def test_a_wrong_decimal_mark_or_encoding_is_refused(opened, tmp_path):
    with pytest.raises(ps.InputError, match="with the decimal mark ','"):
        values_of(opened("a;b\n1.5;2\n", decimal=","))
    for encoding in ("cp1252", "utf-16"):
        (tmp_path / "a.csv").write_bytes("°C,b\n1,2\n".encode(encoding))
        with pytest.raises(ps.InputError, match="save it as UTF-8"):
            ps.open_table(tmp_path / "a.csv")


def test_spaces_between_whole_numbers_are_no_thousands_marks(opened):
    assert values_of(opened("100 200\n300 400\n")).tolist() == [[100, 200], [300, 400]]
    assert values_of(opened("a;b\n100 200;1\n")).tolist() == [[100_200, 1]]


def test_an_excluded_column_is_not_parsed(opened):
    table = opened("a,b,c,d\n1,2,3,4\n5,ERR,7,8\n9,1,2,3\n", exclude="b")
    assert table.feature_names == ["a", "c", "d"]
    assert values_of(table)[1].tolist() == [5, 7, 8]


def test_leading_zeros_make_a_code_only_where_the_column_is_declared_one(opened):
    content = "heading,a\n007,1\n090,2\n"
    assert values_of(opened(content))[:, 0].tolist() == [7, 90]
    assert opened(content).take([0]).heading.tolist() == ["007"]
    assert read(opened(content, index="heading"))[2].tolist() == ["007", "090"]


def test_a_fraction_far_down_is_not_rounded(opened):
    assert values_of(opened(LONG + "0.5,2\n"), 10_000)[-1].tolist() == [0.5, 2]


def test_dropouts_keep_their_positions(opened):
    table = opened("a,b\n1,2\n,\nNA,4\n5,6\n,\n,\n", missing="skip")
    assert read(table)[1].tolist() == [True, False, False, True]


def test_what_is_left_out_is_reported(opened):
    with pytest.warns(ps.DataWarning, match="left out: 'column0', 'note'"):
        table = opened(',a,note\n0,1.5,"x, ""y""\nz"\n1,2.5,w\n')
    assert values_of(table).tolist() == [[1.5], [2.5]]
    with pytest.warns(ps.DataWarning, match="Line 2 .* skipped as units"):
        assert opened("a,b\nm/s2,kg\n1,2\n3,4\n").shape == (2, 2)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [([2**60 + 1, 5], [2**60 + 1, 5]), (["007", "010"], ["007", "010"]), ([0.5, 1], [0.5, 1.0])],
)
def test_an_index_loses_nothing(opened, cells, expected):
    table = opened(f"id,a\n{cells[0]},1\n{cells[1]},2\n", index="id")
    assert read(table)[2].tolist() == expected


def test_day_and_month_are_never_guessed(opened, tmp_path):
    early = "day,a\n" + "01/02/2024,1\n" * 2000
    with pytest.warns(ps.DataWarning, match="day could be the month"):
        assert read(opened(early, "a.csv", index="day"), 5000)[2][0] == "01/02/2024"
    settled = opened(early + "01/13/2024,2\n", index="day")
    assert read(settled, 5000)[2][0] == np.datetime64("2024-01-02")
    opened("day,a\n13/02/2024,1\n", "b.csv", index="day")
    shards = ps.open_table(tmp_path / "?.csv", index="day")
    assert_array_equal(
        read(shards, 5000)[2][[0, 2000]], np.array(["2024-02-01", "2024-02-13"], "M8")
    )


@pytest.mark.filterwarnings("ignore:.*has no rows")
def test_empty_files_among_shards(opened, tmp_path):
    for name, content in {"a.csv": "", "b.csv": "time,temp,load\n", "c.csv": CLEAN}.items():
        opened(content, name, index="time")
    table = ps.open_table(tmp_path / "*.csv", index="time")
    assert values_of(table).tolist() == VALUES
    assert table.locate(0) == (str(tmp_path / "c.csv"), 0)


def test_taken_cells_keep_what_can_be_kept(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b'a,b,note\n1.5,nan,caf\xe9\n2.5,4,"open\n')
    with pytest.warns(ps.DataWarning, match="'note' .* set encoding"):
        taken = ps.open_table(path, columns="a").take([0, 1])
    assert taken.note.tolist() == ["caf\ufffd", '"open']
    assert taken.b.isna().tolist() == [True, False]
