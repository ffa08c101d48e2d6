# moved: use search.building.plan_segments and grow_index
# type: ignore
from pdd_stream.search import building

fits_in_memory = building._surely_fit


def stops_for(recorded, rows):
    stops = sorted({*recorded, rows})
    return stops if len(stops) < building.MAX_SEGMENTS else [stops[0], rows]


def kept_for(rows, recorded, stops, run):
    if not run.workdir.kept:
        return []
    kept = building._find_segments(rows, building.fingerprint(rows.table), stops, run)
    return kept if recorded or not (kept and kept[0].from_update) else []


def spans_of(rows, kept, stops):
    return [rows, stops]


def grown_store(kept, sources, is_segmented, run):
    old, stops = sources[:-1] or (None, [])
    return building.grow_index(sources[-1], run, old, building.SegmentPlan(stops, kept, is_segmented))
