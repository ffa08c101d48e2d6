"""Where pickled models and estimators of earlier releases look for `Transform`."""

from pdd_stream.search.transform import Transform as Transform
from pdd_stream.search.transform import check_metric as checked_metric  # noqa  # moved
from pdd_stream.search.transform import skip_zero_rows as with_directions  # noqa  # moved
