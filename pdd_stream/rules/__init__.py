# moved
from pdd_stream.model.rules import BallRule  # noqa
from pdd_stream.model.rules import BlendRule  # noqa
from pdd_stream.model.rules import Rule  # noqa
from pdd_stream.model.rules import Scorer  # noqa
