# moved
from pdd_stream.model.features import AGE  # noqa
from pdd_stream.model.features import BEFORE  # noqa
from pdd_stream.model.features import IS_REPEAT  # noqa
from pdd_stream.model.features import LEVEL  # noqa
from pdd_stream.model.features import MAX_SCALED_VALUE  # noqa
from pdd_stream.model.features import MOVE  # noqa
from pdd_stream.model.features import NUMBER  # noqa
from pdd_stream.model.features import RUN  # noqa
from pdd_stream.model.features import column_feature  # noqa
from pdd_stream.model.features import row_feature  # noqa
