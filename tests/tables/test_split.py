"""The parts of a table hold its rows at its positions, and begin only where decoding can."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.tables import as_table
from pdd_stream.tables.blocks import join_blocks
from pdd_stream.tables.readers import parquet_layout


def read_apart(table, rows):
    parts = pickle.loads(pickle.dumps(list(as_table(table).split(rows))))
    blocks = [block for part in parts for block in part.blocks(17)]
    sizes = [len(block.values) for block in blocks]
    assert [block.start for block in blocks] == np.cumsum([0, *sizes[:-1]]).tolist()
    return [part.span.start for part in parts], join_blocks(blocks)


@pytest.mark.parametrize("footer_piece", [2**18, 600])
@pytest.mark.parametrize(
    ("rows", "starts"), [(1, [0, 30, 60, 90, 100, 130, 160, 190]), (65, [0, 90, 160]), (999, [0])]
)
def test_parquet_is_cut_at_row_groups(tmp_path, rng, monkeypatch, footer_piece, rows, starts):
    monkeypatch.setattr(parquet_layout, "MAX_FOOTER_PIECE", footer_piece)
    frame = pd.DataFrame(rng.random((200, 2)), pd.RangeIndex(1000, 1400, 2, name="id"), ["a", "b"])
    for name, part in enumerate((frame[:100], frame[:0], frame[100:])):
        part.to_parquet(tmp_path / f"{name}.parquet", row_group_size=30)
    found, block = read_apart(ps.open_table(tmp_path / "*.parquet", index="id"), rows)
    assert found == starts
    assert_array_equal(block.values, frame)
    assert_array_equal(block.index, frame.index)


def test_compressed_feature_maps_are_cut_at_chunks_of_images(tmp_path, rng):
    maps = rng.random((7, 3, 4, 5))
    with h5py.File(tmp_path / "maps.h5", "w") as file:
        file.create_dataset("X", data=maps, chunks=(2, 3, 4, 5), compression="gzip")
    starts, block = read_apart(ps.open_table(tmp_path / "maps.h5", channel_axis=1), 25)
    assert starts == [0, 40, 80, 120]
    assert_array_equal(block.values, np.moveaxis(maps, 1, -1).reshape(-1, 3))
    assert_array_equal(block.group, np.arange(140) // 20)


def test_a_part_names_a_bad_row_by_its_file_and_notices_a_change(tmp_path, rng):
    frame = pd.DataFrame(rng.random((100, 2)), columns=["a", "b"])
    frame.to_parquet(tmp_path / "0.parquet")
    frame.loc[70, "b"] = np.inf
    frame.to_parquet(tmp_path / "1.parquet", row_group_size=50)
    first, _, last = as_table(tmp_path / "*.parquet").split(1)
    with pytest.raises(ps.InputError, match=r"infinity in column 'b', row 70 of .*1\.parquet"):
        list(last.blocks(10))
    frame[:99].to_parquet(tmp_path / "0.parquet")
    with pytest.raises(ps.InputError, match="changed while"):
        list(first.blocks(10))
