# moved
from pdd_stream.tables.source import OTHER, SAMPLE, STRINGS, TEXT, Batch, Field, Pick, Role, Source, arrays_of, as_text, column_name, decoded, fields_of, spread, uneven_lists  # noqa
