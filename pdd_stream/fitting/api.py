# moved
from pdd_stream import _fit
from pdd_stream._fit import fit as fit  # noqa


def fit_tables(tables, request, calibration, run):  # type: ignore
    return _fit.fit_tables(tables, _fit.FitOptions.of(vars(request)), run, calibration)
