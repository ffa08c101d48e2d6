# moved
from pdd_stream.tables.readers.csv_parsing import BLOCK  # noqa
from pdd_stream.tables.readers.csv_parsing import MAX_LINE as LONGEST  # noqa
from pdd_stream.tables.readers.csv_parsing import read_text as file_text  # noqa
