"""Running Fast CPDD on a store: picking the draw, covering by regions, and resuming."""

from dataclasses import asdict

import numpy as np

from pdd_stream.condensing.covering.fast_cpdd.draws import Draw, SampledDraw, WholeDraw
from pdd_stream.condensing.covering.fast_cpdd.regions import (
    WAVES,
    cover_wave,
    regions_pay,
    with_exact_radii,
)
from pdd_stream.condensing.covering.fast_cpdd.rounds import (
    Pace,
    in_memory_batches,
    new_greedy,
    on_disk_batches,
    rounds,
)
from pdd_stream.condensing.covering.marking import Coverage
from pdd_stream.condensing.covering.problem import Problem, TooManyPrototypes
from pdd_stream.condensing.covering.prototypes import Prototypes
from pdd_stream.runtime.disk.workdir import Arrays
from pdd_stream.search.searcher import Searcher

NOT_STARTED, FINISHED = -1, WAVES + 1
# Gains only fall, so a cover is given up early when a round of at least TELLING prototypes
# points to this multiple of its ceiling.
HOPELESS, TELLING = 2, 32


class FastCover:
    """One cover at one limit. Its whole state is the arrays that `_state` gives."""

    def __init__(self, problem: Problem, coverage: Coverage, start: Prototypes, stage: int) -> None:
        self._problem, self._coverage, self._store = problem, coverage, coverage.store
        store, plan, options = coverage.store, coverage.store.plan, problem.options
        self._name, self._seeds = (
            problem.name(f"stage-{stage}"),
            [options.seed, stage, *problem.salt],
        )
        self._allowed = options.allowed(store.size)
        self._batches = in_memory_batches(plan)
        if store.resident is None:
            self._batches = on_disk_batches(plan, store.is_regrouped)

        saved = store.run.checkpoints.load(self._name) or {}
        self._chosen = [Prototypes.restored(saved, "chosen") if saved else start]
        self._count = len(self._chosen[0])
        self._unconfirmed = Prototypes.restored(saved, "unconfirmed") if saved else start[:0]
        self._wave = int(saved.get("wave", NOT_STARTED))
        self._pace = Pace(self._batches.first)
        greedy = new_greedy(coverage.limit, problem.k, options, plan)
        if saved:
            store.run.progress.say(f"Resuming with {self._count:,} prototypes from the workdir.")
            self._pace = Pace(**{name: saved[f"pace.{name}"].item() for name in vars(self._pace)})
            greedy.clock[:] = saved["clock"]
        coverage.add(self._chosen[0])
        coverage.add(self._unconfirmed)

        self._draw: Draw
        if store.resident is None:
            self._draw = SampledDraw(greedy, coverage, self._seeds, saved)
        else:
            searcher = Searcher(store.resident, store.run.threads, plan.scratch_bytes)
            live, own_rows = coverage.marking(0).apply(searcher), problem.radii_of.own_rows
            self._draw = WholeDraw(greedy, own_rows or searcher, live, self._seeds, saved)

    def run(self) -> Prototypes:
        """Return the prototypes that it started with, followed by the new ones."""
        run, pace, allowed = self._store.run, self._pace, self._allowed
        with run.progress.phase("choosing prototypes") as reach:
            self._cover_regions()
            for chosen in rounds(self._draw, self._radii_of, allowed, self._batches, pace):
                self._add(chosen)
                left = 0 if pace.done else pace.candidates_left(allowed or 0)
                if self._wave == NOT_STARTED and not pace.done and self._regions_pay():
                    self._wave = 0
                self._checkpoint()
                reach(pace.candidates, pace.candidates + int(left))
                self._cover_regions()
        run.candidates += pace.sampled
        run.rounds += pace.rounds
        return Prototypes.joined(self._chosen)

    def _radii_of(self, slots: np.ndarray, limit: float) -> np.ndarray:
        return self._problem.radii_of.of_rows(self._draw.greedy.searcher.partition, slots, limit)

    def _regions_pay(self) -> bool:
        store, allowed = self._store, self._allowed or 0
        return regions_pay(store, self._problem.k, self._pace, self._batches, allowed)

    def _add(self, chosen: Prototypes) -> None:
        self._chosen.append(chosen)
        self._count += len(chosen)
        left = 0 if self._pace.done else self._pace.inliers_left - (self._allowed or 0)
        expected = self._count + max(left, 0) / self._pace.mean_gain
        hopeless = len(chosen) >= TELLING and expected > HOPELESS * self._problem.ceiling
        if hopeless or self._count > self._problem.ceiling:
            raise TooManyPrototypes(self._problem.theta, expected)

    def _cover_regions(self) -> None:
        if self._wave in (NOT_STARTED, FINISHED):
            return
        problem, store, coverage = self._problem, self._store, self._coverage
        with store.run.progress.phase("covering region by region", WAVES + 1) as reach:
            while self._wave < WAVES:
                wave = cover_wave(coverage, self._wave, problem.k, problem.options, self._seeds)
                chosen = Prototypes.joined([self._unconfirmed[:0], *wave])
                coverage.add(chosen)
                self._unconfirmed = Prototypes.joined([self._unconfirmed, chosen])
                self._wave += 1
                to_go = max(min(WAVES, len(store.parts)) / self._wave, 1)
                expected = self._count + len(self._unconfirmed) * to_go
                if expected > problem.ceiling * min(to_go, HOPELESS):
                    raise TooManyPrototypes(self._problem.theta, expected)
                self._checkpoint()
                reach(self._wave)
            confirmed = with_exact_radii(self._unconfirmed, problem.radii_of)
        coverage.withdraw(len(confirmed))
        coverage.add(confirmed)
        self._add(confirmed)
        assert isinstance(self._draw, SampledDraw)
        self._draw.forget_waiting()
        self._unconfirmed, self._wave = Prototypes.none(store.plan), FINISHED
        self._checkpoint()

    def _checkpoint(self) -> None:
        self._store.run.save_if_due(self._name, self._state)

    def _state(self) -> Arrays:
        self._chosen = [Prototypes.joined(self._chosen)]
        state = self._chosen[0].saved("chosen") | self._unconfirmed.saved("unconfirmed")
        state |= {f"pace.{name}": np.array(value) for name, value in asdict(self._pace).items()}
        state |= {"wave": np.array(self._wave), "clock": self._draw.greedy.clock}
        return state | self._draw.save()
