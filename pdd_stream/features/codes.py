# moved
from pdd_stream.model.preprocessing import group_rows as rows_by_number  # noqa
from pdd_stream.model.novelty import hash_categories as codes_of  # noqa
from pdd_stream.model.novelty import find_codes as places_in  # noqa
