"""Text from a pipe is read as the same text in a file is, and each row as soon as it comes."""

import numpy as np
import pandas as pd
import pytest

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.readers.pipes import read_pipe

pytestmark = pytest.mark.filterwarnings("ignore::pdd_stream.DataWarning")
LIKE = as_table(pd.DataFrame({"a": [0.5], "b": [1.5]}), with_categories=True).spec
TEXTS = [
    "a,b\n1.5,2\n3,NA\n,\n5,6",
    "Logger 7\nStation,12\n\nid,a,b\n-,mm,bar\n007,1.5,2\n12,3,4\n",
    '\ufeffnote;b;a\r\n"two\r\nlines";1.5;2\r\nété;3;4\r\n',
    "a;b\n" + "1,5;2\n" * 12,
    '990001,"NORTH FIELD",XX,-5.0,36.1\na,b\n1.5,2\n3,4\n5,6\n',
    "1.5\t2\n3\t4\n\n\n",
]


class Pipe:
    def __init__(self, pieces):
        self.pieces, self.reads = iter(pieces), 0

    def read1(self, size):
        self.reads += 1
        return next(self.pieces, b"")


def values_of(data):
    return np.vstack(list(as_table(data, like=LIKE).iter_chunks()))


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize("text", TEXTS)
def test_a_pipe_has_the_rows_of_a_file(tmp_path, text, step):
    data = text.encode()
    (tmp_path / "x.csv").write_bytes(data)
    pipe = Pipe(data[at : at + step] for at in range(0, len(data), step))
    np.testing.assert_array_equal(values_of(read_pipe(pipe, LIKE)), values_of(tmp_path / "x.csv"))


def test_a_model_knows_its_own_names_though_they_are_numbers(tmp_path):
    like = as_table(pd.DataFrame({"400": [0.5], "500": [1.5]})).spec
    (tmp_path / "x.csv").write_text("400,500\n0.25,1.25\n")
    for data in (tmp_path / "x.csv", read_pipe(Pipe([b"400,500\n", b"0.25,1.25\n"]), like)):
        assert np.vstack(list(as_table(data, like=like).iter_chunks())).tolist() == [[0.25, 1.25]]


def test_no_row_waits_for_the_next_and_errors_name_their_line():
    pipe = Pipe([b"title\n", b"id,a,b\n", b"007,1,2\n", b"12,3,4\n", b"13,oops,4\n"])
    blocks = as_table(read_pipe(pipe, LIKE), like=LIKE, index="id").blocks(10)
    for reads, name, row in [(3, "007", [1, 2]), (4, "12", [3, 4])]:
        block = next(blocks)
        assert (pipe.reads, str(block.index[0]), block.values.tolist()) == (reads, name, [row])
    with pytest.raises(ps.InputError, match="Line 5 of the standard input has 'oops'"):
        next(blocks)
