# moved: BallScorer(points, radii, metric) is Index(points, metric, Threads(1), radii=radii)
from typing import Any

from pdd_stream.runtime.threads import Threads
from pdd_stream.search.index import Index


class BallScorer(Index):
    def __init__(self, points: Any, radii: Any, metric: str) -> None:
        super().__init__(points, metric, Threads(1), radii=radii)
