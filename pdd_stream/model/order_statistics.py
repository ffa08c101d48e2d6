# moved
from pdd_stream.model.calibration import chance_of_at_least  # noqa
from pdd_stream.model.calibration import order_quantile  # noqa
