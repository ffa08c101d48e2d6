# moved
from pdd_stream.tables.spec import ReadSpec as Options  # noqa
from pdd_stream.tables.spec import parse_options  # noqa
