"""Where pickled models and estimators of earlier releases look for `Transform`."""

from pdd_stream.search.transform import Transform as Transform
