# moved
from pdd_stream.tables.readers.files import TREE_FORMATS as TREES, detect_format as format_of, open_files, open_tree as hierarchy  # noqa
