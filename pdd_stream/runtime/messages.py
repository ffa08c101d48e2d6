# moved
from pdd_stream.runtime.errors import explain_failure as explain_failure  # noqa
from pdd_stream.runtime.errors import one_line as one_line  # noqa
from pdd_stream.runtime.errors import strict_json as strict_json  # noqa
