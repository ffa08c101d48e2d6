"""The paper's rule: the least distance + radius over the prototypes."""

from dataclasses import dataclass

import numpy as np

from pdd_stream.rules.rule import Rule, Scorer


@dataclass(frozen=True, eq=False, kw_only=True)
class BallRule(Rule):
    name = "ball"

    def over(self, prototypes: np.ndarray, metric: str) -> Scorer:
        from pdd_stream.search import scoring

        return scoring.BallScorer(prototypes, self.radii, metric)
