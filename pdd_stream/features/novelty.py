# moved
from pdd_stream.model.novelty import Novelty  # noqa
from pdd_stream.model.novelty import select_rare_checks as rare_watches  # noqa
