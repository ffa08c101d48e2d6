# moved
# type: ignore
# ruff: noqa
"""Old attribute names and signatures, until their last callers have switched."""

import dataclasses as dc

from pdd_stream.model import calibration as c, intervals as i, model as m, novelty as n
from pdd_stream.model import preprocessing as p, rules as r, scoring as s
from pdd_stream.model.detector import Detector
from pdd_stream.model.metadata import Metadata


def alias(cls, **names):
    for old, new in names.items():
        found = vars(cls).get(new)
        setattr(cls, old, property(lambda self, new=new: getattr(self, new)) if found is None else found)


def keywords(cls, **names):
    init = cls.__init__

    def __init__(self, *args, **named):
        for old, new in names.items():
            if old in named:
                named[new] = named.pop(old)
        init(self, *args, **named)

    cls.__init__ = __init__


alias(m.Model, detectors="_detectors", calibration="_calibration", record="_metadata", features="_preprocessor", transform="_transform", width="_width", recipe="_spec", _recipe="_spec", column_names="_column_names", cells="_raw", firsts="_offsets", label="_label", detector_of="_detector_of", detector_for="_detector_for")
alias(Detector, features="preprocessor", cells="raw", novel_beyond="with_novelty_above")
alias(p.Preprocessor, numbers="n_scaled", points="to_points", as_read="split", fullness="window_fullness", marks="find_novel", values_of="to_values")
alias(p.RawFeatureReader, cells="read")
alias(p.Encoding, of="fit", width="n_flags", filled="fill_missing")
alias(n.Novelty, of="fit", marks="find", shown="learn", only="restrict", with_categories="select_categories", merged="merge")
alias(n.NovelCells, watches="checks")
alias(r.BlendRule, doubts="penalties", slack="residual_axes", over="build_scorer")
alias(r.BlendScorer, least="min_score")
alias(c.Calibration, as_near_as_allowed="nearest_to_rate", pooled="pool", with_alarms="add_alarms")
alias(s.Scan, least_memory="min_memory")
alias(s.ScoreChunk, cells="_raw")
alias(i.Gap, of="parse")
alias(i.OrderChecker, see="check")
alias(Metadata, recipe="spec")
keywords(Metadata, recipe="spec")
keywords(Detector, features="preprocessor", cells="raw")
keywords(r.BlendRule, doubts="penalties", slack="residual_axes")
_threshold, _init = c.Calibration.threshold, m.Model.__init__
c.Calibration.threshold = lambda self, theta=0.0: _threshold(self)


def _old_init(self, detectors=(), calibration=None, metadata=None, record=None, **named):
    if "recipe" in named:
        named["spec"] = named.pop("recipe")
    recorded = {f.name: named.pop(f.name) for f in dc.fields(Metadata) if f.name in named}
    metadata = metadata or record
    if recorded:
        metadata = dc.replace(metadata, **recorded) if metadata else Metadata(**recorded)
    if named:
        if detectors:
            (old,) = detectors
            pre = dc.replace(old.preprocessor, transform=named.pop("transform", old.preprocessor.transform))
            raw = named.pop("prototypes", old.raw)
            detectors = (dc.replace(old, preprocessor=pre, raw=raw, rule=dc.replace(old.rule, **named)),)
        else:
            detectors = (Detector.of_balls(**named),)
    _init(self, detectors, calibration, metadata)


m.Model.__init__ = _old_init
m.Model.__dataclass_fields__ = dc.make_dataclass("Old", ["detectors", "calibration", "record"]).__dataclass_fields__
m.Model.changed = lambda self, **parts: dc.replace(self, **parts)
