"""What an operator asks of a run on the command line, and which job each order is for."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pdd_stream.nightly.config import Job
from pdd_stream.nightly.inputs import find_inputs
from pdd_stream.nightly.outputs import OutputFolder, run_number
from pdd_stream.nightly.state import load_state
from pdd_stream.runtime.errors import InputError, listing
from pdd_stream.runtime.paths import as_path


class Orders(NamedTuple):
    """The options of `run_jobs`. For a single job, the group "" stands for all."""

    accept: Sequence[str] = ()
    rollback: str | None = None
    resume: bool = False
    accept_creep: Sequence[str] = ()


def divide_orders(jobs: Sequence[Job], orders: Orders) -> list[Orders]:
    """Return the orders for each job, and refuse any that is for none."""
    if orders.rollback is not None and orders.resume:
        raise InputError("--rollback pins a model and --resume ends that; give only one of them.")
    files, groups = _match_inputs(jobs, orders.accept), _match_groups(jobs, orders.accept_creep)
    runs = _match_run(jobs, orders.rollback)
    return list(map(Orders, files, runs, [orders.resume] * len(jobs), groups))


def _match_inputs(jobs: Sequence[Job], paths: Sequence[str]) -> list[list[str]]:
    wanted = {os.path.realpath(as_path(path)): path for path in paths}
    accepted = [
        [path for path in find_inputs(job) if os.path.realpath(path) in wanted] if wanted else []
        for job in jobs
    ]
    claimed = {os.path.realpath(path) for own in accepted for path in own}
    for real_path, path in wanted.items():
        if real_path not in claimed:
            raise InputError(f"{path} is not an input of any job; accept only files that are.")
    return accepted


def _match_groups(jobs: Sequence[Job], groups: Sequence[str]) -> list[list[str]]:
    known: list[set[str]] = [set() for _ in jobs]
    for job, own in zip(jobs, known, strict=True) if groups else ():
        with suppress(InputError):  # the job's run will say that its state is damaged
            own.update(load_state(OutputFolder(job.output).state).references)
    names = set().union(*known)
    groups = ["" if group == "all" and group not in names else group for group in groups]
    for group in set(groups) - names - {""}:
        choices = f"one of {listing(sorted(names - {''}))}, or " if any(names) else ""
        raise InputError(f"No job has a reference for the group {group!r}; give {choices}all.")
    return [[group for group in groups if own and (group in own or not group)] for own in known]


def _match_run(jobs: Sequence[Job], wanted: str | None) -> list[str | None]:
    if wanted is None:
        return [None] * len(jobs)
    kept = [[path.stem for path in OutputFolder(job.output).list_runs("models")] for job in jobs]
    number = int(wanted) if wanted.isdecimal() else None
    runs = [
        next((run for run in own if run == wanted or run_number(run) == number), None)
        for own in kept
    ]
    if not any(runs):
        choices = ", ".join(sorted({run for own in kept for run in own})) or "none"
        raise InputError(f"No job has kept a model of run {wanted!r}; those kept are {choices}.")
    if sum(map(bool, runs)) > 1:
        raise InputError(f"Several jobs have a model of run {wanted!r}; choose one with --job.")
    return runs
