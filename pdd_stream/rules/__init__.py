"""How prototypes give a score and an explanation. A rule knows nothing of how they were chosen.

A new rule is a file with a `Rule` and its `Scorer`, and a place in `RULES`.
"""

from pdd_stream.rules.ball import BallRule
from pdd_stream.rules.blend import BlendRule
from pdd_stream.rules.rule import Rule, Scorer

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (BallRule, BlendRule)}

__all__ = ["RULES", "BallRule", "BlendRule", "Rule", "Scorer"]
