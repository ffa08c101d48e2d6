# moved
from pdd_stream.model.preprocessing import Preprocessor as Features  # noqa
from pdd_stream.model.preprocessing import Describe  # noqa
