"""Text files laid out as the public data sets and the loggers of this field lay them out."""

import signal
import zipfile

import numpy as np
import peak
import pytest
from saving import read, values_of

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.readers import csv_parsing

pytestmark = pytest.mark.filterwarnings("ignore:Columns .* left out")

VALUES = (np.random.default_rng(0).normal(size=(40, 3)) * [1, 20, 300]).round(2)
NAMES = ["a", "b", "c"]


def lines(pattern, top="", comma=False):
    """Fill a pattern for each row: {a}, {b}, {c} are its values, {n} counts from 1."""
    rows = []
    for n, row in enumerate(VALUES.tolist(), 1):
        cells = [str(item).replace(".", ",") for item in row] if comma else row
        rows.append(pattern.format(n=n, **dict(zip(NAMES, cells, strict=True))) + "\n")
    return top + "".join(rows)


# The content, and the names of the features.
LAYOUTS = {
    "iris": (lines("{a},{b},{c},Iris-setosa") + "\n", None),
    "NSL-KDD": (lines("{a},tcp,ftp_data,SF,{b},{c},normal"), None),
    "adult": (lines("{a}, State-gov, {b}, Never married, {c}, <=50K"), None),
    "turbofan": (lines("{a} {b} {c}  "), None),
    "Fortran": (lines("{a:16.7e}{b:16.7e}{c:16.7e}"), None),
    "ecoli": (lines("AAT_ECOLI{n:<4} {a:6} {b:7}  {c:8}  cp"), None),
    "auto-mpg": (lines('{a:<7} {b:<8} {c:<9}\t"ford torino {n}"'), None),
    "seeds": (lines("{a}\t{b}\t{c}").replace("1\t", "1\t\t"), None),
    "aligned under names": (lines("{a:8}{b:9}{c:10}", "       a        b         c\n"), NAMES),
    "savetxt": (lines("{a} {b} {c}", "# made by rig\n# a b c\n"), NAMES),
    "comments and no names": (lines("{a},{b},{c}", "# rig 2, north\n"), None),
    "segmentation": (lines("GRASS,{a},{b},{c}", ";;; Image data\n\n\na,b,c\n\n"), NAMES),
    "station line": (lines("{a},{b},{c}", '990001,"NORTH FIELD",XX,-5.0,36.1\na,b,c\n'), NAMES),
    "serial number": (lines("{a},{b},{c}", "Logger\n20871\na,b,c\n"), NAMES),
    "SKAB": (lines("2020-03-09 10:14:{n:02};{a};{b};{c}", "datetime;a;b;c\n"), NAMES),
    "SWaT": (
        lines(" 22/12/2015 4:00:{n:02} PM,{a},{b},{c},Normal", ",P1,,P2,\n Time,a, b,c,State\n"),
        NAMES,
    ),
    "WADI": (
        lines(
            "9/25/2017,6:00:{n:02}.000 PM,{a},{b},{c}",
            "Created: 10/9/2017 6:05:57.359 PM\nNumber of rows: 1.2E+6\n\nDate,Time,a,b,c\n",
        ),
        NAMES,
    ),
    "logger": (
        lines(
            '"2024-01-01 00:{n:02}:00",{a},{b},{c}',
            '"TOA5","Site","CR1000","12","OS","CPU:x","5","T"\n"T","a","b","c"\n'
            '"TS","degC","%","1/min"\n"","Avg","Smp","Smp"\n',
        ),
        NAMES,
    ),
    "German Excel": (lines("{n}.01.2024;{a};{b};{c}", "\ufeffTag;a;b;c\n", comma=True), NAMES),
    "air quality": (lines("x;{a};{b};{c};;", "s;a;b;c;;\n", comma=True) + ";;;;;\n" * 9, NAMES),
    "decimal commas and spaces": (lines("{a} {b} {c}", "a b c\n", comma=True), NAMES),
    "write.table": (lines('"{n}" {a} {b} {c}', '"a" "b" "c"\n'), NAMES),
    "write.csv": (lines('"{n}",{a},{b},{c}', '"","a","b","c"\n'), NAMES),
    "genes": (lines("gene{n}\t{a}\t{b}\t{c}", "a\tb\tc\n"), NAMES),
    "single quotes": (lines("'x, {n}',{a},{b},{c}", "'s','a','b','c'\n"), NAMES),
    "backslashes": (lines('"say \\"x, y\\"",{a},{b},{c}', "s,a,b,c\n"), NAMES),
    "apostrophes": (
        lines("Delft,{a},{b},{c}", "s,a,b,c\n")
        .replace("Delft", "'s-Bosch", 1)
        .replace("ft", "'", 1),
        NAMES,
    ),
    "semicolons in notes": (lines("{a},{b},{c},x;y", "a,b,c,s\n"), NAMES),
    "notes of two lines": (lines('{a},{b},{c},"ok, so\nx, y, z, w"', "a,b,c,s\n"), NAMES),
    "a rating of average": (
        lines("{a},{b},{c},good", "a,b,c,s\n").removesuffix("good\n") + "average\n",
        NAMES,
    ),
    "a name that ends a line": (lines("{a},{b},{c}", '"a\n",b,c\n'), NAMES),
    "a very long note": (lines("{a},{b},{c},s", "a,b,c,s\n")[:-1] + "x" * 300_000, NAMES),
}


@pytest.fixture
def opened(tmp_path):
    def open_text(content, name="data.txt", **options):
        (tmp_path / name).write_bytes(content.encode(options.get("encoding", "utf-8")))
        return ps.open_table(tmp_path / name, **options)

    return open_text


@pytest.mark.filterwarnings("error:.*read as values", "ignore:.*skipped as")
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(opened, name):
    content, names = LAYOUTS[name]
    table = opened(content)
    assert table.feature_names == names
    assert values_of(table).tolist() == VALUES.tolist()


def test_options_override_the_guess(opened):
    content = lines("{a}~{b}~{c}", '1~2~3\nan "open quote\n°a~b~c\n')
    for encoding in ("cp1252", "utf-16"):
        table = opened(content, delimiter="~", skip_rows=2, encoding=encoding)
        assert table.feature_names == ["°a", "b", "c"]
        assert values_of(table).tolist() == VALUES.tolist()


@pytest.mark.parametrize("blanks", [1200, 50_000])
def test_a_column_takes_the_type_of_values_far_down(opened, blanks):
    table = opened("a,note,b\n" + "1,,\n" * blanks + "2,pump,3\n")
    assert table.feature_names == ["a", "b"]


def test_columns_of_gaps_keep_their_places(opened):
    assert opened("1,NA\n2,NA\n").shape == (2, 2)
    assert opened("# rig\n# north\na\tb\tc\n1\t\t2\n3\t\t4\n").feature_names == NAMES


def test_an_unused_column_is_never_read(opened):
    content = "a,b,c\n" + "1,2,3\n" * 2000 + "4,ERR,6\n"
    for options in ({"columns": ["c", "a"]}, {"exclude": "b"}, {"index": "b"}):
        assert sorted(values_of(opened(content, **options), 5000)[-1]) == [4, 6]


def test_a_total_under_numbered_rows_is_no_id(opened):
    with pytest.raises(ps.InputError, match=r"Line 5 .* summary"):
        values_of(opened("id,a\n1,2\n2,3\n3,9\nTotal,14\n", index="id"))


def test_a_total_and_a_mean_are_seen_on_either_side_of_a_block_s_end(opened):
    rows = "".join(f"row {number},2,\n" for number in range(2000))
    content = f"name,a,note\n{rows}Total,4000,{'x' * 600_000}\nMean,2,\n"
    with pytest.raises(ps.InputError, match=r"Line 2002 .* summary"):
        values_of(opened(content))


def test_declared_words_are_gaps(opened):
    table = opened("a,b\n1,--\n2,--\n3,4\n", na_values=["--"], missing="skip")
    assert read(table)[1].tolist() == [False, False, True]


@pytest.mark.parametrize(
    "ids",
    [
        ["7.1", "7.10"],
        ["1" * 38, "1" * 37 + "2"],
        ["1e5", "+3"],
        [*map(str, range(40_000)), "R17"],
        [*map(str, range(40_000)), "007"],
        ["a\nb", 'x,"y"'],
        ["1.2.3", "1.2.4"],
        ["31/02/2024", "13/01/2024"],
    ],
    ids=lambda ids: ids[-1][:8],
)
def test_ids_come_back_as_written(opened, ids):
    cells = ['"' + item.replace('"', '""') + '"' for item in ids]
    table = opened("id,a\n" + "".join(f"{cell},1\n" for cell in cells), index="id")
    assert read(table, 50_000)[2].tolist() == ids


def test_a_later_file_is_read_as_the_model_read_its_own(opened, tmp_path):
    history = opened(lines("13/01/2024;{a};{b};{c}", "t;a;b;c\n", comma=True), index="t")
    (tmp_path / "today.csv").write_text("t;a;b;c\n01/02/2024;0,5;1;2\n")
    values, _, index = read(as_table(tmp_path / "today.csv", like=as_table(history).spec))
    assert (values.tolist(), index[0]) == ([[0.5, 1, 2]], np.datetime64("2024-02-01"))


def test_lines_are_counted_through_notes_that_span_blocks(opened):
    content = "a,note\n" + '1,"x\ny\nz"\n' * 40_000 + "oops,w\n"
    with pytest.raises(ps.InputError, match=r"Line 120002 .*'oops'"):
        values_of(opened(content), 50_000)


def test_a_zip_archive_gives_its_only_file_or_the_one_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("set/t.csv", lines("{a},{b},{c}"))
        archive.writestr("__MACOSX/set/._t.csv", "\0")
    assert values_of(ps.open_table(path)).tolist() == VALUES.tolist()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("u.csv", "1,2\n")
    with pytest.raises(ps.InputError, match=r"set dataset to one of 'set/t.csv', 'u.csv'"):
        ps.open_table(path)
    assert ps.open_table(path, dataset="u.csv").shape == (1, 2)


def test_an_interrupt_is_not_taken_for_a_bad_file(opened, monkeypatch):
    monkeypatch.setattr(csv_parsing.csv, "open_csv", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        opened("a,b\n1,2\n")


PIECES = [
    *',,,;;\t|  \n\n\n\r""\'\\#.-e\0\1',
    *["1", "22", "3.5", "007", "a", "NA", "total", "1/2/24", "9:00", "é", "\ufeff"],
]


@pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
@pytest.mark.parametrize("seed", range(3))
def test_any_bytes_give_a_table_or_an_input_error(tmp_path, seed):
    rng, path, tables = np.random.default_rng(seed), tmp_path / "a.csv", 0
    samples = [content[:150] for content, _ in LAYOUTS.values()]
    choices = [{}, {}, {"index": 0}, {"header": True}, {"decimal": ","}, {"skip_rows": 1}]
    for _ in range(50):
        text = list(rng.choice(samples).rpartition("\n")[0] if rng.random() < 0.6 else "")
        for _ in range(rng.integers(4 if text else 20)):
            text.insert(rng.integers(len(text) + 1), PIECES[rng.integers(len(PIECES))])
        path.write_bytes("".join(text).encode() if rng.random() < 0.95 else rng.bytes(40))
        try:
            table = ps.open_table(path, **choices[rng.integers(len(choices))])
            tables += sum(map(len, table.iter_chunks())) == table.shape[0]
        except ps.InputError as error:
            assert "a.csv" in str(error)
    assert tables > 5


@pytest.mark.slow
@pytest.mark.parametrize(("files", "rows", "width"), [(500, 100, 10), (1, 30, 50_000)])
def test_many_files_and_wide_ones_keep_the_budget(tmp_path, files, rows, width):
    (tmp_path / "small.txt").write_text("1.5,2\n" * 3)
    for number in range(files):
        (tmp_path / f"{number}.csv").write_text((",".join(["1.5"] * width) + "\n") * rows)
    job = "result = sum(len(item.values) for item in ps.open_table(data).blocks(4, memory // 2))"
    small, data = str(tmp_path / "small.txt"), str(tmp_path / "*.csv")
    assert peak.within(64 * 10**6, job, {"data": small}, data=data) == files * rows


NOTED = lines("{a},{b},{c},ok", "a,b,c,note\n")


@pytest.mark.parametrize(
    ("line", "note"), [("1,2,3", ""), ("1,2,3,pump, north,off", "pump, north,off")]
)
def test_a_closing_note_may_be_absent_or_hold_delimiters(opened, line, note):
    with pytest.warns(ps.DataWarning, match="Line 42 .* put down to the text"):
        values, _, notes = read(opened(f"{NOTED}{line}\n4,5,6,end\n", index="note"))
    assert values[-2:].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert notes[-2:].tolist() == [note, "end"]


@pytest.mark.filterwarnings("ignore:.*put down to the text")
def test_a_closing_note_may_be_rare(opened):
    table = opened(lines("{a},{b},{c}", "a,b,c,note\n") + "1,2,3,oiled\n4,5,6\n")
    assert values_of(table).tolist() == [*VALUES.tolist(), [1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("line", ["1,2", "1,5,2,3,ok", "1,2,3,ok4,5,6,ok", "1,2,ok"])
@pytest.mark.filterwarnings("ignore:.*put down to the text")
def test_no_number_moves_to_mend_a_line(opened, line):
    with pytest.raises(ps.InputError, match="Line 42 "):
        values_of(opened(f"{NOTED}{line}\n4,5,6,end\n"))


def test_bytes_of_another_encoding_matter_only_where_they_are_used(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(f"Halle Süd\n{NOTED}1,2,3,café\n".encode("cp1252"))
    assert values_of(ps.open_table(path)).tolist() == [*VALUES.tolist(), [1, 2, 3]]
    with pytest.raises(ps.InputError, match=r"Line 43 .* 'note'.* set encoding"):
        read(ps.open_table(path, index="note"))
    assert read(ps.open_table(path, index="note", encoding="cp1252"))[2][-1] == "café"


@pytest.mark.parametrize(
    ("note", "cause"), [("a\0b\1", "is damaged"), ('"unfinished ""5', "opens a quote")]
)
@pytest.mark.parametrize("rows_below", [0, 1, 20_000])
def test_damage_matters_only_where_it_is_used(opened, note, cause, rows_below):
    content = f"{NOTED}1,2,3,{note}\n" + "4,5,6,ok\n" * rows_below
    expected = [*VALUES.tolist(), [1, 2, 3], *[[4, 5, 6]] * rows_below]
    assert values_of(opened(content)).tolist() == expected
    with pytest.raises(ps.InputError, match=f"Line 42 .* 'note', which {cause}"):
        read(opened(content, index="note"))


def test_zeros_in_place_of_rows_are_refused(opened):
    with pytest.raises(ps.InputError, match="stretch of zero bytes"):
        values_of(opened(f"{NOTED}1,2,3,o" + "\0" * 9 + "k\n4,5,6,ok\n"))


def test_a_nul_after_each_number_does_not_cost_the_column(opened):
    with pytest.raises(ps.InputError, match=r"Line 2 .* 'c', which is damaged"):
        values_of(opened(lines("{a},{b},{c}\0", "a,b,c\n")))


def test_a_name_in_another_encoding_matters_only_if_its_column_is_used(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes(lines("{a},{b},{c},{n},ok", "a,b,c,°C,Größe\n").encode("cp1252"))
    for options in ({"columns": NAMES}, {"exclude": [3]}):
        assert values_of(ps.open_table(path, **options)).tolist() == VALUES.tolist()
    for options in ({}, {"exclude": ["°C"]}, {"columns": NAMES, "index": 4}):
        with pytest.raises(ps.InputError, match="set encoding"):
            ps.open_table(path, **options)


def test_addresses_are_text_and_fortran_exponents_are_numbers(opened):
    table = opened("ip,x\n192.168.100.147,1.5D+02\n192.168.100.150,2.5d-01\n")
    assert values_of(table).tolist() == [[150], [0.25]]


def test_whole_numbers_above_fractions_may_be_names(opened):
    with pytest.warns(ps.DataWarning, match="Line 1 .* read as values"):
        opened(lines("{a},{b},{c}", "400,410,420\n"))


def test_codes_far_from_every_reading_are_names(opened):
    rows = "".join(f"{a}\t12\t{b}\t12\n" for a, b, _ in VALUES.tolist()) * 2
    with pytest.warns(ps.DataWarning, match="Line 1 .* read as names"):
        table = opened("1000\t0\t7008\t0\n" + rows)
    assert values_of(table)[:, [0, 2]].tolist() == VALUES[:, :2].tolist() * 2
    with pytest.warns(ps.DataWarning, match="Line 1 .* read as values"):
        assert opened("1\t0\t7\t0\n" + rows).shape == (81, 4)
    assert opened("0\t0\t0\t0\n" + rows).shape == (81, 4)


def test_a_category_that_looks_missing_is_kept_in_a_file_with_no_other(opened, tmp_path):
    history = as_table(opened("a,region\n1,NA\n2,EU\n"), with_categories=True)
    (tmp_path / "today.csv").write_text("a,region\n1,NA\n2,NA\n")
    (block,) = as_table(tmp_path / "today.csv", like=history.spec).blocks(9)
    assert block.categories.tolist() == [["NA"], ["NA"]]


def test_a_formatted_empty_cell_adds_no_column_to_a_sheet(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in VALUES.tolist():
        book.active.append(row)
    book.active["F20"].number_format = "0.00"
    book.save(tmp_path / "a.xlsx")
    assert values_of(ps.open_table(tmp_path / "a.xlsx")).tolist() == VALUES.tolist()


def test_where_tells_ids_apart_however_far_down_they_lie(opened):
    content = "lot,a\n" + "7.10,1\n" * 20_000
    for wanted in ("7.1", 7.1):
        table = opened(content + "7.1,2\n", where={"lot": wanted})
        assert np.flatnonzero(read(table, 50_000)[1]).tolist() == [20_000]
    with pytest.warns(ps.DataWarning, match="equal numbers '7.10'"):
        table = opened(content + "8.00,2\n", where={"lot": 7.1})
    assert read(table, 50_000)[1].sum() == 20_000


def test_a_last_column_without_a_name_may_go_blank(opened, tmp_path):
    history = opened(lines("{a},{b},{c}"))
    (tmp_path / "today.csv").write_text("1,2,\n3,4,\n")
    values = next(as_table(tmp_path / "today.csv", like=as_table(history).spec).iter_chunks())
    np.testing.assert_array_equal(values, [[1, 2, np.nan], [3, 4, np.nan]])


@pytest.mark.filterwarnings("ignore:These columns are blank")
def test_a_note_may_appear_in_a_column_that_was_blank(opened, tmp_path):
    model = ps.fit(opened(lines("{a},{b},{c},", "a,b,c,note\n") + "1,2,3,\n" * 100))
    model.save(tmp_path / "model.h5")
    (tmp_path / "today.csv").write_text("a,b,c,note\n1,2,3,oiled\n1,2,3,\n1,2,3,dry\n1,2,3,7\n")
    with pytest.warns(ps.DataWarning, match="'note' was blank in training"):
        labels = ps.load(tmp_path / "model.h5").predict(tmp_path / "today.csv")
    assert labels.tolist() == [1, 1, 1, -1]


@pytest.mark.slow
def test_a_category_of_a_million_values_keeps_the_budget(tmp_path):
    for name, rows in (("small.csv", 12_000), ("large.csv", 1_000_000)):
        numbers = np.random.default_rng(0).normal(size=rows).round(3).tolist()
        body = "".join(f"{number},user-{at}\n" for at, number in enumerate(numbers))
        (tmp_path / name).write_text("a,user\n" + body)
    job = (
        "table = ps.open_table(data, categories='user')\n"
        "result = ps.fit(table, max_prototypes=200, memory=memory, threads=1).category_names"
    )
    small, data = str(tmp_path / "small.csv"), str(tmp_path / "large.csv")
    assert list(peak.within(100 * 10**6, job, {"data": small}, data=data)) == ["user"]


def test_any_column_can_show_that_points_are_decimal(opened):
    assert values_of(opened("a;s;b\n40.032;x;4.448e-01\n")).tolist() == [[40.032, 0.4448]]
