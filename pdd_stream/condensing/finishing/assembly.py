"""From prototypes to a model."""

from dataclasses import asdict
from typing import Any

from pdd_stream.condensing.covering.problem import Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.model import Model
from pdd_stream.store.rows import TrainingRows


def assemble(problem: Problem, chosen: Prototypes, rows: TrainingRows, **settings: Any) -> Model:
    """The uncalibrated model of `chosen`, with the prototypes in their original units."""
    table, run = rows.table, problem.store.run
    if rows.transform.is_identity and table.index_name is None:
        values, ids = chosen.points.astype(table.dtype, copy=False), None
    else:
        values, ids = table.take(chosen.positions, problem.store.plan.reader_bytes)
        run.bytes_read += values.nbytes
    run.check_inputs()
    return Model(
        prototypes=values,
        radii=chosen.radii,
        rows=chosen.positions,
        ids=ids,
        gains=chosen.gains,
        k=problem.k,
        theta=problem.theta,
        transform=rows.transform,
        feature_names=table.feature_names,
        index_name=table.index_name,
        n_rows=rows.span.stop,
        n_training=problem.store.size,
        held_out=rows.held_out,
        settings=asdict(problem.options) | settings,
        stats=run.stats() | {"partitions": len(problem.store.parts)},
        complete=problem.options.is_complete,
        recipe=table.recipe,
        ids_in_utc=table.times_in_utc,
    )
