"""Feature maps as tables: each position of each image is a row, and the image is its group."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays.rows import FileArray, MemoryArray, Reader, RowArray
from pdd_stream.tables.columns.fields import Field, Source
from pdd_stream.tables.options import Options

IMAGE = "image"


class _Positions(RowArray):
    """An array of images, read by positions. With no `axis`, each image's value is repeated."""

    def __init__(self, images: RowArray, each: int, axis: int | None) -> None:
        self.images, self.each, self.axis = images, each, axis
        self.run_rows = each
        tail = images.shape[1:] if axis is None else (images.shape[axis],)
        self.shape, self.dtype = (images.shape[0] * each, *tail), images.dtype
        for name in ("access", "seekable", "portable", "stamps", "notes", "problem"):
            setattr(self, name, getattr(images, name))
        self.least_memory = images.least_memory + 4 * images.row_bytes

    @property
    def chunk_rows(self) -> int:
        return self.images.chunk_rows * self.each

    def read(self, start: int, stop: int, read: Reader | None = None) -> np.ndarray:
        first = start // self.each
        images = (read or self.images.read)(first, -(-stop // self.each))
        image, position = np.divmod(np.arange(start, stop) - first * self.each, self.each)
        if self.axis is None:
            return images[image]
        last = np.moveaxis(images, self.axis, -1)
        return last[image, *np.unravel_index(position, last.shape[1:-1])]

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with self.images.reader(memory - 4 * self.images.row_bytes) as read:
            held, end = np.empty(0), 0

            def forward(first: int, stop: int) -> np.ndarray:
                """Keep the last image, since readers do not go back."""
                nonlocal held, end
                unread = [read(max(first, end), stop)] if end < stop else []
                pieces = [held[-1:]] * (first < end) + unread
                held, end = pieces[0] if len(pieces) == 1 else np.concatenate(pieces), stop
                return held

            yield lambda start, stop: self.read(start, stop, forward)


class _Count(RowArray):
    seekable = portable = True

    def __init__(self, first: int, count: int) -> None:
        self.first, self.shape, self.dtype = first, (count,), np.dtype(np.int64)

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.arange(self.first + start, self.first + stop, dtype=self.dtype)


def by_position(source: Source, options: Options, first_image: int) -> Source:
    """Return the source with a row for each position, if `channel_axis` asks for that."""
    axis = options.channel_axis
    if axis is None or source.group or source.rows == 0:
        return source
    maps, *others = sorted(source.fields, key=lambda field: field.side)
    shape = maps.array.shape if maps.array and all(one.side for one in others) else ()
    if len(shape) < 3 and options.like:
        return source  # rows of channels already
    known = options.like and options.like.channel_axis == axis and options.like.map_axes
    if known and len(shape) == known - 1 and type(maps.array) is MemoryArray and not others:
        maps = replace(maps, array=MemoryArray(maps.array.array[None]))
        shape = (1, *shape)
    if known and (len(shape) != known or (maps.mask and maps.mask.shape != shape)):
        raise InputError(
            f"Feature maps of {known} axes are expected, with the images along the first, but "
            f"{source.label} has another shape; give one image as image[None]."
        )
    if not maps.array or len(shape) < 3 or not 0 < abs(axis) < len(shape):
        raise InputError(
            f"channel_axis={axis} does not suit {source.label}{f', of shape {shape}' * bool(shape)}"
            "; give one array of three or more axes, with the images along the first."
        )
    each = math.prod(shape[1:]) // max(1, shape[axis])

    def spread(field: Field, axis: int | None = None) -> Field:
        array, mask = (one and _rows(one, each, axis) for one in (field.array, field.mask))
        return replace(field, array=array, mask=mask, exact=field.exact and spread(field.exact))

    count = _Count(first_image, shape[0])
    others = [one for one in others if one.names != [IMAGE]]
    others.append(Field([IMAGE], 1, count.dtype, count, side=True))
    channels = replace(spread(maps, axis), names=None, width=shape[axis])
    rows = Source(source.kind, [channels, *map(spread, others)], shape[0] * each)
    rows.path, rows.dataset, rows.stamps = source.path, source.dataset, source.stamps
    rows.notes, rows.group, rows.images = source.notes, IMAGE, shape[0]
    rows.map_axes = len(shape)
    return rows


def _rows(images: RowArray, each: int, axis: int | None) -> RowArray:
    positions = _Positions(images, each, axis)
    if axis in (-1, len(images.shape) - 1):
        # Channels that come last lie in rows already.
        if type(images) is MemoryArray and images.array.flags.c_contiguous:
            return MemoryArray(images.array.reshape(positions.shape))
        if type(images) is FileArray and not images.by_column:
            images = copy.copy(images)
            images.shape = positions.shape
            return images
    return positions
