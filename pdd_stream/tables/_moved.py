# moved: old names and members, until nothing uses them
# mypy: ignore-errors
# ruff: noqa
from pdd_stream.tables import api
from pdd_stream.tables.opening import as_table
from pdd_stream.tables.shard import Shard
from pdd_stream.tables.spec import ReadSpec
from pdd_stream.tables.table import TableReader


def alias(cls, **names):
    for old, new in names.items():
        setattr(cls, old, property(lambda s, n=new: getattr(s, n), lambda s, v, n=new: setattr(s, n, v)))


def open_mixed(data, **options):
    return as_table(data, with_categories=True, **options)


def open_like(data, recipe, **options):
    return as_table(data, like=recipe, **options)


def stretches_of(table, rows):
    return table.split(rows)


alias(TableReader, recipe="spec", mixed="with_categories", stamps="file_stats", side_names="id_names", side_bytes="id_bytes", least_memory="min_memory")
alias(Shard, recipe="spec", stamps="file_stats", side_names="id_names", least_memory="min_memory")
alias(ReadSpec, mixed="with_categories", as_mixed="for_fit")
ReadSpec.of_release = ReadSpec.of_names
_init, _read = ReadSpec.__init__, TableReader.read
ReadSpec.__init__ = lambda self, *a, mixed=None, **k: _init(self, *a, **k | ({} if mixed is None else {"with_categories": mixed}))
TableReader.read = lambda self, *a, sides=None, **k: _read(self, *a, **k | ({} if sides is None else {"ids": sides}))
TableReader.take = lambda self, *a: (lambda block: (block.values, block.index))(self.gather(*a))
api.Table.__getattr__ = lambda self, name: object.__getattribute__(self, name) if name.startswith(("__", "_pdd")) else getattr(self._pdd_reader, name)
