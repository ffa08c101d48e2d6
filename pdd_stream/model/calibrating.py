# moved
from pdd_stream.model.calibration import BYTES_PER_SCORE  # noqa
from pdd_stream.model.calibration import calibrate as calibrated_on  # noqa
from pdd_stream.model.calibration import calibrate_groups as by_group  # noqa
from pdd_stream.model.calibration import plan_sampling as reading_for  # noqa
from pdd_stream.model.calibration import sample_scores as sampled_scores  # noqa
