"""From a store and a theta to prototypes, and from prototypes to a model."""

from dataclasses import asdict
from typing import Any

from pdd_stream.condensing.coverage import Coverage
from pdd_stream.condensing.cpdd import cover_exactly
from pdd_stream.condensing.fast_run import FastCover
from pdd_stream.condensing.prototypes import Prototypes, Task
from pdd_stream.condensing.pruning import prune_cover
from pdd_stream.model import Model
from pdd_stream.store.ledger import fresh_ledger
from pdd_stream.store.rows import TrainingRows


def choose_prototypes(task: Task, start: Prototypes | None = None) -> Prototypes:
    """Cover the inliers at each limit in turn, adding to `start`, and prune if the rule says so."""
    store, checkpoints = task.store, task.store.run.checkpoints
    chosen = Prototypes.none(store.plan) if start is None else start
    limits = task.rule.limits(task.theta)
    for stage, limit in enumerate(limits):
        if saved := checkpoints.load(task.name(f"covered-{stage}")):
            chosen = Prototypes.restored(saved, "chosen")
            continue
        with fresh_ledger(store) as ledger:
            coverage = Coverage(store, ledger, limit)
            if task.rule.method == "cpdd":
                chosen = cover_exactly(task, coverage, chosen, stage)
            else:
                chosen = FastCover(task, coverage, chosen, stage).run()
        store.run.check_inputs()
        checkpoints.save(task.name(f"covered-{stage}"), chosen.saved("chosen"))
    return prune_cover(task, chosen) if task.rule.prune else chosen


def assemble(task: Task, chosen: Prototypes, rows: TrainingRows, **settings: Any) -> Model:
    """The uncalibrated model of `chosen`, with the prototypes in their original units."""
    table, run = rows.table, task.store.run
    if rows.transform.is_identity and table.index_name is None:
        values, ids = chosen.points.astype(table.dtype, copy=False), None
    else:
        values, ids = table.take(chosen.positions, task.store.plan.reader_bytes)
        run.bytes_read += values.nbytes
    run.check_inputs()
    return Model(
        prototypes=values,
        radii=chosen.radii,
        rows=chosen.positions,
        ids=ids,
        gains=chosen.gains,
        k=task.k,
        theta=task.theta,
        transform=rows.transform,
        feature_names=table.feature_names,
        index_name=table.index_name,
        n_rows=rows.span.stop,
        n_training=task.store.size,
        held_out=rows.held_out,
        settings=asdict(task.rule) | settings,
        stats=run.stats() | {"partitions": len(task.store.parts)},
        complete=task.rule.is_complete,
        recipe=table.recipe,
        ids_in_utc=table.times_in_utc,
    )
