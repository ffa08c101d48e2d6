# moved
from pdd_stream.model.scoring import Scan as Reading  # noqa
from pdd_stream.model.scoring import open_for_model as table_for  # noqa
from pdd_stream.model.scoring import describe_rows as describer  # noqa
from pdd_stream.model.scoring import transform_rows as points_of  # noqa
from pdd_stream.model.scoring import find_prototypes as prototypes_in  # noqa
from pdd_stream.model.scoring import same_rows  # noqa
