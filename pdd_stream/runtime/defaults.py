"""The choices and defaults that the functions, the command, the estimators and nightly share.

This imports nothing, so that the command's help can show them without loading the library.
"""

METRICS = ("euclidean", "manhattan", "chebyshev", "angular")
# Those under which a blend of rows makes sense.
FIT_METRICS = ("euclidean", "angular")
METRIC_ALIASES = {"cosine": "angular"}
SCALES = ("auto", "standard", "robust", "minmax")
HOLD_OUTS = ("auto", "random", "blocks")
METHODS = ("fcpdd", "cpdd")

DEFAULT_RATE = 0.01
DEFAULT_SAMPLE_SIZE = 100
DEFAULT_TOLERANCE = 1e-4
DEFAULT_MEMORY = "1GB"

# An incident is severe if its peak is above this many thresholds. Milder ones are mostly the tail
# of the normal rows. The report marks severe incidents, and the nightly job does not learn them.
SEVERE = 1.5
