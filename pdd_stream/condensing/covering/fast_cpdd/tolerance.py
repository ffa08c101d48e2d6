"""When Fast CPDD may stop: a confidence bound on the inliers among the undecided rows."""

import math

# Check j spends RISK / (j (j + 1)), so that all checks together spend at most RISK.
RISK = 0.005


def few_inliers(found: int, sample: int, undecided: int, check: int, allowed: float) -> bool:
    """Whether `undecided` rows hold at most `allowed` inliers, if a fresh sample had `found`.

    This is Chernoff's bound, which Hoeffding showed to hold without replacement too.
    """
    if sample == undecided or allowed >= undecided:
        return found <= allowed
    evidence, share = math.log(check * (check + 1) / RISK) / sample, found / sample
    return share < allowed / undecided and _divergence(share, allowed / undecided) >= evidence


def _divergence(share: float, truth: float) -> float:
    pairs = ((share, truth), (1 - share, 1 - truth))
    return sum(seen * math.log(seen / max(true, 1e-300)) for seen, true in pairs if seen)
