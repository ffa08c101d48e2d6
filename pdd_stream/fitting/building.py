# moved
from pdd_stream import _fit


def build(tables, request, run):  # type: ignore
    return _fit.fit_uncalibrated(tables, _fit.FitOptions.of(vars(request)), run)
