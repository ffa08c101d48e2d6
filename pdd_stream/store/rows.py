# moved
from pdd_stream.search.rows import TrainingRows, read_blocks, usable_points  # noqa
from pdd_stream.search.rows import position_array as listed  # noqa
from pdd_stream.tables.cache import materialize as settle  # noqa
