# moved
from pdd_stream.model.preprocessing import Preprocessor as Features  # noqa
