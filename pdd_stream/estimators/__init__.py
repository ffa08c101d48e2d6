"""`fit`, and both papers' methods, as scikit-learn outlier detectors.

`base` has scikit-learn's conventions. The detectors in `prototypes` each hold a `Model`.
`neighbours` has NNDD and CNNDD, and `ensemble` has FS-EOCC. Those that no verb fits for them share
the steps in `training`. Every distance from a row to a model comes from the layers below.
`sampler` has `coreset` as a step of a pipeline.
"""

from pdd_stream.runtime.errors import optional_module

optional_module("sklearn", "sklearn", "pdd_stream.estimators")

from pdd_stream.estimators import old_pickles  # noqa: E402
from pdd_stream.estimators.ensemble import FSEOCC  # noqa: E402
from pdd_stream.estimators.neighbours import CNNDD, NNDD  # noqa: E402
from pdd_stream.estimators.prototypes import CPDD, PDD, BlendDetector, FastCPDD  # noqa: E402
from pdd_stream.estimators.sampler import CoresetSampler  # noqa: E402
from pdd_stream.estimators.subset import NeighbourNorm  # noqa: E402

__all__ = ["CNNDD", "CPDD", "FSEOCC", "NNDD", "PDD", "BlendDetector", "CoresetSampler", "FastCPDD"]

old_pickles.register_old_names(
    {
        "blended": {"BlendDetector": BlendDetector},
        "condensed": {"CPDD": CPDD, "FastCPDD": FastCPDD},
        "uncondensed": {"PDD": PDD},
        "norms": {"NeighbourNorm": NeighbourNorm},
    }
)
