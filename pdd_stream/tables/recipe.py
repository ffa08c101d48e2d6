"""Names in the pickles of released estimators, which must go on loading."""

import sys
from types import ModuleType

from pdd_stream.tables.source import Role
from pdd_stream.tables.spec import ReadSpec

Recipe = ReadSpec

# A pickled recipe may hold members of `Role`, which pickle looks for in a module that is gone.
_OLD_MODULE = "pdd_stream.tables.columns.fields"
vars(sys.modules.setdefault(_OLD_MODULE, ModuleType(_OLD_MODULE)))["Role"] = Role
