"""Feature maps as tables: each position of each image is a row, and the image is its group."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pdd_stream.runtime.errors import InputError
from pdd_stream.tables.arrays import FileArray, MemoryArray, RangeArray, Reader, RowArray
from pdd_stream.tables.source import Field, Source
from pdd_stream.tables.spec import ReadSpec

# The name of the column that holds each row's image number.
IMAGE = "image"


def split_positions(source: Source, options: ReadSpec, first_image: int) -> Source:
    """Return the source with a row for each position, if `channel_axis` asks for that."""
    axis, like = options.channel_axis, options.like
    if axis is None or source.group or source.rows == 0:
        return source
    maps, *others = sorted(source.fields, key=lambda field: field.side)
    shape = maps.array.shape if maps.array and all(field.side for field in others) else ()
    if len(shape) < 3 and like:
        return source  # these are rows of channels already
    if like and like.channel_axis == axis and like.map_axes:
        if len(shape) == like.map_axes - 1 and type(maps.array) is MemoryArray and not others:
            # A single image gets the axis that counts images.
            maps = replace(maps, array=MemoryArray(maps.array.array[None]))
            shape = (1, *shape)
        if len(shape) != like.map_axes or (maps.mask and maps.mask.shape != shape):
            raise InputError(
                f"Feature maps of {like.map_axes} axes are expected, with the images along the "
                f"first, but {source.label} has another shape; give one image as image[None]."
            )
    if len(shape) < 3 or not 0 < abs(axis) < len(shape):
        described = f"{source.label}, of shape {shape}" if shape else source.label
        raise InputError(
            f"channel_axis={axis} does not suit {described}; give one array of three or more "
            "axes, with the images along the first."
        )
    positions = math.prod(shape[1:]) // max(1, shape[axis])
    numbers = RangeArray(range(first_image, first_image + shape[0]))
    others = [field for field in others if field.names != [IMAGE]]
    others.append(Field([IMAGE], 1, numbers.dtype, numbers, side=True))
    fields = [replace(_split_field(maps, positions, axis), names=None, width=shape[axis])]
    fields += [_split_field(field, positions, None) for field in others]

    split = Source(source.kind, fields, shape[0] * positions)
    split.path, split.dataset, split.notes = source.path, source.dataset, source.notes
    split.file_stats = source.file_stats
    split.group, split.images, split.map_axes = IMAGE, shape[0], len(shape)
    return split


def _split_field(field: Field, positions: int, axis: int | None) -> Field:
    return replace(
        field,
        array=field.array and _split_array(field.array, positions, axis),
        mask=field.mask and _split_array(field.mask, positions, axis),
        exact=field.exact and _split_field(field.exact, positions, None),
    )


def _split_array(images: RowArray, positions: int, axis: int | None) -> RowArray:
    split = _PositionArray(images, positions, axis)
    if axis in (-1, len(images.shape) - 1):
        # Channels that come last lie in rows already.
        if type(images) is MemoryArray and images.array.flags.c_contiguous:
            return MemoryArray(images.array.reshape(split.shape))
        if type(images) is FileArray and not images.by_column:
            images = copy.copy(images)
            images.shape, images.stride = split.shape, split.row_bytes
            return images
    return split


class _PositionArray(RowArray):
    """An array of images, read by positions. With no `axis`, each image's value is repeated."""

    def __init__(self, images: RowArray, positions: int, axis: int | None) -> None:
        self.images, self.positions, self.axis = images, positions, axis
        row_shape = images.shape[1:] if axis is None else (images.shape[axis],)
        self.shape, self.dtype = (images.shape[0] * positions, *row_shape), images.dtype
        self.access, self.seekable, self.portable = images.access, images.seekable, images.portable
        self.derive_from(images)
        self.min_memory = images.min_memory + 4 * images.row_bytes

    @property
    def chunk_rows(self) -> int:
        return self.images.chunk_rows * self.positions

    @property
    def gather_rows(self) -> int:
        return self.positions

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._read_with(self.images.read, start, stop)

    @contextmanager
    def reader(self, memory: int) -> Iterator[Reader]:
        with self.images.reader(memory - 4 * self.images.row_bytes) as read:
            held, end = np.empty(0), 0

            def read_images(first: int, stop: int) -> np.ndarray:
                """Keep the last image for the next call, since readers do not go back."""
                nonlocal held, end
                pieces = [held[-1:]] if first < end else []
                if end < stop:
                    pieces.append(read(max(first, end), stop))
                held, end = pieces[0] if len(pieces) == 1 else np.concatenate(pieces), stop
                return held

            yield lambda start, stop: self._read_with(read_images, start, stop)

    def _read_with(self, read_images: Reader, start: int, stop: int) -> np.ndarray:
        first = start // self.positions
        images = read_images(first, -(-stop // self.positions))
        image, position = np.divmod(np.arange(start, stop) - first * self.positions, self.positions)
        if self.axis is None:
            return images[image]
        channels_last = np.moveaxis(images, self.axis, -1)
        return channels_last[image, *np.unravel_index(position, channels_last.shape[1:-1])]
