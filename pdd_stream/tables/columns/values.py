# moved
from pdd_stream.tables.values import finite_rows, number_of  # noqa
from pdd_stream.tables.times import parse_time  # noqa


def instant(value):  # type: ignore
    return parse_time(value)[0]
