"""From a problem to prototypes, by either algorithm: one stage for each limit."""

from pdd_stream.condensing.covering.cpdd import cover_exactly
from pdd_stream.condensing.covering.fast_cpdd.driver import FastCover
from pdd_stream.condensing.covering.fast_cpdd.shortcut import cover_by_shortcut, shortcut_pays
from pdd_stream.condensing.covering.marking import Coverage
from pdd_stream.condensing.covering.problem import Problem
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.store.ledger import fresh_ledger


def cover(problem: Problem, start: Prototypes | None = None) -> Prototypes:
    """Cover the inliers at each limit in turn, adding to `start`."""
    store, checkpoints = problem.store, problem.store.run.checkpoints
    if start is None and shortcut_pays(problem.radii_of, problem.options):
        return cover_by_shortcut(problem)[1]
    chosen = Prototypes.none(store.plan) if start is None else start
    limits = problem.options.limits(problem.theta)
    for stage, limit in enumerate(limits):
        if saved := checkpoints.load(problem.name(f"covered-{stage}")):
            chosen = Prototypes.restored(saved, "chosen")
            continue
        with fresh_ledger(store) as ledger:
            coverage = Coverage(store, ledger, limit)
            if problem.options.method == "cpdd":
                chosen = cover_exactly(problem, coverage, chosen, stage)
            else:
                chosen = FastCover(problem, coverage, chosen, stage).run()
        store.run.save(problem.name(f"covered-{stage}"), chosen.saved("chosen"))
    return chosen
