# moved
from pdd_stream.cpdd.theta import theta_quantile as theta_level  # noqa
