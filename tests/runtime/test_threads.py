"""Work shared among threads is done once, and ends when its caller does."""

import signal
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from pdd_stream.runtime.parallel import Pool, Threads, map_tasks


def work_until_abandoned(under_way, stopped, item):
    """Add `item` to `stopped` only if the work is abandoned before it ends by itself."""
    under_way.set()
    with suppress(CancelledError):
        for _ in range(20_000):
            Threads(1).check()
            time.sleep(0.001)
        return
    stopped.append(item)


def test_many_small_calls_start_no_more_threads_than_one():
    before = threading.active_count()
    for _ in range(5000):
        assert Threads(3).map(abs, [-1, -2, -3]) == [1, 2, 3]
    assert threading.active_count() <= before + 2


def test_a_pass_leaves_no_thread_behind_even_if_it_fails():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_tasks(Threads(2), lambda _, n: 1 / n, zip(range(-9, 9)), 2))
    assert threading.active_count() == before


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("while_waiting", [False, True])
def test_ctrl_c_reaches_work_that_has_threads_of_its_own(while_waiting, request):
    # As Polars does when it is imported: the signal then ends only waits that have a timeout.
    signal.siginterrupt(signal.SIGINT, False)
    request.addfinalizer(lambda: signal.siginterrupt(signal.SIGINT, True))
    under_way, stopped = threading.Event(), []

    def work(_):
        if threading.current_thread() is not threading.main_thread():
            return Threads(2).map(partial(work_until_abandoned, under_way, stopped), [True])
        under_way.wait()
        if not while_waiting:
            raise KeyboardInterrupt
        main = threading.main_thread().ident
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()

    with pytest.raises(KeyboardInterrupt):
        Threads(2).map(work, [0, 1])
    assert stopped == [True]


def test_ctrl_c_while_threads_are_called_in_stops_those_already_at_work(monkeypatch):
    submit, under_way, ended = Pool.submit, threading.Event(), []

    def interrupt(*_):
        under_way.wait(30)
        raise KeyboardInterrupt

    def submit_once(*arguments):
        monkeypatch.setattr(Pool, "submit", interrupt)
        return submit(*arguments)

    monkeypatch.setattr(Pool, "submit", submit_once)
    with pytest.raises(KeyboardInterrupt):
        Threads(3).map(partial(work_until_abandoned, under_way, ended), [0, 1, 2])
    assert ended == [0]


def test_ctrl_c_while_a_thread_starts_leaves_none_behind(monkeypatch):
    start, started, release = threading.Thread.start, [], threading.Event()

    def start_and_interrupt_the_second(thread):
        start(thread)
        started.append(thread)
        if len(started) == 2:
            raise KeyboardInterrupt

    pool = Pool(2)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_and_interrupt_the_second)
        pool.submit(release.wait, 30)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(abs, -1)
    release.set()
    closing = threading.Thread(target=pool.__exit__, daemon=True)
    closing.start()
    for thread in (closing, *started):
        thread.join(10)
        assert not thread.is_alive()


def test_a_pool_waits_for_a_thread_that_took_a_call_as_ctrl_c_came(monkeypatch):
    start, late, begun, ended = threading.Thread.start, [], threading.Event(), threading.Event()

    def work():
        begun.set()
        time.sleep(0.2)
        ended.set()

    def let_the_second_overtake(thread):
        if not late:
            return late.append(thread)
        start(thread)
        begun.wait(30)
        start(late[0])
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", let_the_second_overtake)
    with Pool(2) as pool:
        pool.submit(work)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(abs, -1)
    assert ended.is_set()


def test_a_pool_runs_its_calls_at_the_same_time():
    meeting = threading.Barrier(4, timeout=30)
    with Pool(4) as pool:
        arrivals = [pool.submit(meeting.wait) for _ in range(8)]
        assert sorted(call.result() for call in arrivals) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_work_is_done_where_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    found = map_tasks(Threads(8), lambda some, n: some.map(abs, [n, -n]), [(1,), (2,)], 2)
    assert list(found) == [[1, 1], [2, 2]]


def test_a_call_can_be_cancelled_only_before_it_begins():
    begun, release, made = threading.Event(), threading.Event(), []

    def hold():
        begun.set()
        return release.wait(30)

    with Pool(1) as pool:
        running, queued = pool.submit(hold), pool.submit(made.append, "cancelled")
        last = pool.submit(made.append, "last")
        begun.wait(30)
        assert (running.cancel(), queued.cancel()) == (False, True)
        assert (running.ends_within(0.01), queued.ends_within(0.01)) == (False, True)
        release.set()
        assert (running.result(), running.result(), queued.result()) == (True, True, None)
        last.wait()
    assert made == ["last"]


def test_a_helper_that_comes_too_late_holds_none_of_the_work(monkeypatch):
    release = threading.Event()
    with Pool(1) as pool:
        monkeypatch.setattr("pdd_stream.runtime.parallel.shared_pool", lambda: pool)
        pool.submit(release.wait, 30)
        rows, items = np.arange(4), np.arange(2)
        results = Threads(2).map(partial(np.add, rows), items)
        watched = [weakref.ref(array) for array in (rows, items, *results)]
        del rows, items, results
        held = [array() is not None for array in watched]
        release.set()
    assert held == [False] * 4


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_a_failed_call_raises_for_its_caller_and_spares_the_pool(kind):
    def fail():
        raise kind

    with Pool(1) as pool:
        with pytest.raises(kind):
            pool.submit(fail).result()
        assert pool.submit(abs, -1).result() == 1
