# moved
from pdd_stream.tables.readers.trees import SeveralTablesError  # noqa
