"""When Fast CPDD may stop: a confidence bound on the inliers among the undecided rows."""

import math

# Check j spends RISK / (j (j + 1)), so that all checks together spend at most RISK.
RISK = 0.005


def most_inliers(found: int, sample: int, undecided: int, check: int) -> float:
    """An upper bound on the inliers among `undecided` rows, of which a fresh sample had `found`.

    It is Chernoff's bound, which Hoeffding showed to hold without replacement too.
    """
    if sample == undecided:
        return found
    evidence, share = math.log(check * (check + 1) / RISK) / sample, found / sample
    low, high = share, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _divergence(share, middle) < evidence else (low, middle)
    return high * undecided


def _divergence(share: float, truth: float) -> float:
    pairs = ((share, truth), (1 - share, 1 - truth))
    return sum(seen * math.log(seen / max(true, 1e-300)) for seen, true in pairs if seen)
