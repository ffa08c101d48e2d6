# moved
from pdd_stream.model.incidents import Incident  # noqa
from pdd_stream.model.incidents import IncidentFinder  # noqa
from pdd_stream.model.incidents import relative_scores as excess  # noqa
