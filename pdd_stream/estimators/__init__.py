"""`fit`, and both papers' methods, as scikit-learn outlier detectors.

The classes here own scikit-learn's conventions, NNDD's norms, CNNDD's subset and FS-EOCC's
clusters. Every distance from a row to a model comes from the layers below.
"""

from pdd_stream.runtime.errors import optional_module

optional_module("sklearn", "sklearn", "pdd_stream.estimators")

from pdd_stream.estimators.blended import BlendDetector  # noqa: E402
from pdd_stream.estimators.condensed import CPDD, FastCPDD  # noqa: E402
from pdd_stream.estimators.ensemble import FSEOCC  # noqa: E402
from pdd_stream.estimators.neighbours import CNNDD, NNDD  # noqa: E402
from pdd_stream.estimators.uncondensed import PDD  # noqa: E402

__all__ = ["CNNDD", "CPDD", "FSEOCC", "NNDD", "PDD", "BlendDetector", "FastCPDD"]
