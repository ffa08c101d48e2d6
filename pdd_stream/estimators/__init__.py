"""`fit`, and both papers' methods, as scikit-learn outlier detectors.

base         scikit-learn's conventions, and input of any size
prototypes   the detectors that hold a `Model`: BlendDetector, CPDD, FastCPDD and PDD
neighbours   NNDD and CNNDD
subset       their score, and the rows that CNNDD keeps
ensemble     FS-EOCC
training     the start of a fit that no verb makes, and the allowances for small tables
sampler      `coreset` as a step of a pipeline
old_pickles  opening the estimators that earlier releases pickled
"""

from pdd_stream.runtime.errors import optional_module

optional_module("sklearn", "sklearn", "pdd_stream.estimators")

from pdd_stream.estimators.ensemble import FSEOCC  # noqa: E402
from pdd_stream.estimators.neighbours import CNNDD, NNDD  # noqa: E402
from pdd_stream.estimators.old_pickles import register_old_names  # noqa: E402
from pdd_stream.estimators.prototypes import CPDD, PDD, BlendDetector, FastCPDD  # noqa: E402
from pdd_stream.estimators.sampler import CoresetSampler  # noqa: E402

__all__ = ["CNNDD", "CPDD", "FSEOCC", "NNDD", "PDD", "BlendDetector", "CoresetSampler", "FastCPDD"]

register_old_names("estimators.blended", BlendDetector=BlendDetector)
register_old_names("estimators.condensed", CPDD=CPDD, FastCPDD=FastCPDD)
register_old_names("estimators.uncondensed", PDD=PDD)
