# moved
from pdd_stream.results import check_format  # noqa
from pdd_stream.results import write_incidents_alone  # noqa
from pdd_stream.results import write_scores  # noqa
from pdd_stream.results import Tally  # noqa
