"""Names in the pickles of released estimators, which must go on loading."""

import sys

from pdd_stream.tables import source
from pdd_stream.tables.spec import ReadSpec

Recipe = ReadSpec
# A pickled recipe may hold members of `Role`, which it looks for in this module of that release.
sys.modules.setdefault("pdd_stream.tables.columns.fields", source)
