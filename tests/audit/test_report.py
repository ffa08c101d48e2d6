import base64
import os
import re
import shutil
import subprocess
import sys
from html import unescape
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import oracle
import pandas as pd
import pytest
from audit.pages import ODD, no_figures, page_of, text_of
from cli.running import run
from model.handmade import METRICS, altered, cover, model_of, write_table
from numpy.testing import assert_array_equal

import pdd_stream as ps
from pdd_stream.audit.overview import Overview
from pdd_stream.audit.report import write_report
from pdd_stream.model.fitted import as_fitted
from pdd_stream.runtime.parallel import Threads

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

NAMES = ["<b>cost</b> $\\x{ & $", "温度 {{ 7*7 }}"]
WORST_ID = "<i id='odd'>pump & 7</i>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    rng = np.random.default_rng(0)
    model = cover(rng.normal(size=(600, 2)), 5, 0.8, feature_names=NAMES)
    frame = pd.DataFrame(rng.normal(size=(500, 2)), columns=NAMES)
    frame["<unit>"] = [f"pump {number}" for number in range(500)]
    frame.loc[77] = [0.0, 12.0, WORST_ID]
    path = tmp_path_factory.mktemp("report") / "report.html"
    table = ps.open_table(frame, index="<unit>")
    write_report(model.calibrate(rng.normal(size=(400, 2))), path, table)
    return path


def overview_of(model, data, **options):
    overview = Overview(as_fitted(model))
    for chunk in model.iter_scores(data, **options):
        overview.add(chunk)
    return overview


def figures(text):
    found = re.findall(r'<img id="(\w+)"[^>]*base64,([^"]+)"', text)
    return {name: ElementTree.fromstring(base64.b64decode(image)) for name, image in found}


def test_the_page_is_self_contained_and_names_stay_text_in_its_plots(page):
    text = page.read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+):', text)) == {"data"}
    assert list(figures(text)) == ["histogram", "coverage", "view"]
    assert set(NAMES) <= set(figures(text)["view"].itertext())


@pytest.mark.slow
def test_chromium_shows_the_plots_and_the_worst_row(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync".split()  # noqa: SIM905
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1000,2000"]
    flags += [f"--screenshot={tmp_path / 'page.png'}", "--dump-dom"]
    done = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, timeout=120)
    document = done.stdout.decode()
    cells = re.findall(r"<td.*?>(.*?)</td>", document.partition('id="worst"')[2], re.DOTALL)
    assert [unescape(cell) for cell in cells[:2]] == ["row 77", WORST_ID]
    assert re.search(r"<bdi>(.*?)</bdi>", cells[6])[1] == NAMES[1]
    assert not re.search(r"<i |<b>cost|<unit|<script", document)
    pixels = matplotlib.image.imread(tmp_path / "page.png")[..., :3] * 255
    for colour in ((0x4C, 0x86, 0xB8), (0xE3, 0xEE, 0xF7)):  # accepted bars, accepted region
        assert (np.abs(pixels - colour).max(axis=2) < 2).sum() > 10_000


def test_the_overview_is_exact_and_the_same_under_any_budget(rng):
    rows = rng.integers(-9, 10, (40_000, 3)).astype(np.float32)
    model = model_of(rows[:9], np.ones(9), 4.0)
    scores = oracle.scores(rows, rows[:9], np.ones(9))
    rows[::1000], scores[::1000] = np.nan, np.nan
    table = ps.open_table(rows, missing="skip")
    small, large = (overview_of(model, table, memory=memory) for memory in (5 * 10**6, 10**9))
    assert (small.scored, small.rejected, small.skipped) == (39_960, sum(scores > 4), 40)
    assert small.counts[:30].sum() == sum(scores <= 4)
    assert small.counts[-1] == sum(scores > 12) > 0
    worst = [row["position"] for row in small.describe_worst()]
    assert_array_equal(worst, np.argsort(-scores, kind="stable")[:20])
    assert_array_equal(small.drawn[1], large.drawn[1])
    assert np.isfinite(small.sample).all() and small.sample.shape == (4000, 3)


@pytest.mark.parametrize(("width", "metric"), [*zip((1, 5, 300, 2), METRICS, strict=True)])
def test_any_width_with_and_without_data(rng, tmp_path, width, metric):
    rows, path = rng.normal(size=(150, width)), tmp_path / "report.html"
    model = cover(rows, 3, 0.5 * width**0.5 + (width > 2) * 3, metric)
    write_report(model, path)
    assert list(figures(path.read_text("utf-8"))) == ["coverage", "view"]
    write_report(altered(model, gains=None), path, iter([rows]))
    assert list(figures(path.read_text("utf-8"))) == ["histogram", "coverage", "view"]
    assert f"{sum(model.predict(rows) < 0)} of 150 rows" in path.read_text("utf-8")


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.slow
def test_degenerate_models_and_data(tmp_path, width):
    rows, path = np.ones((9, width)), tmp_path / "report.html"
    write_report(model_of(rows[:0], [], 1.0), path, rows)
    assert "no prototypes" in path.read_text("utf-8")
    constant = altered(cover(rows, 4, 0.0), feature_names=[f"a\x01{n}" for n in range(width)])
    write_report(constant, path, rows)
    assert len(figures(path.read_text("utf-8"))) == 3
    write_report(constant, path, rows[:0])
    assert "no usable rows" in path.read_text("utf-8")


def test_the_coverage_curve_counts_what_the_first_prototypes_accept(rng):
    rows = rng.normal(size=(500, 3))
    model = model_of(rows[:200], rng.random(200), 1.0)
    within = oracle.distances(rows, rows[:200]) + model.radii <= 1
    counts, shares = overview_of(model, rows).measure_coverage(Threads())
    right = [within[:, :count].any(axis=1).mean() for count in counts]
    assert_array_equal(shares, right)
    assert (counts[0], counts[-1]) == (1, 200)
    assert right[-1] == np.mean(model.predict(rows) > 0)


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        (["alice/plant/today.csv"], ["today.csv"]),
        (["alice/a.csv", "bob/b.csv"], ["a.csv", "b.csv"]),
        (["alice/p1/today.csv", "alice/p2/today.csv"], ["p1/today.csv", "p2/today.csv"]),
        (["alice/today.csv", "bob/today.csv"], ["today.csv (file 1)", "today.csv (file 2)"]),
    ],
)
@no_figures
def test_the_page_names_files_but_no_folder_or_user(rng, tmp_path, monkeypatch, files, shown):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    paths = [tmp_path / name for name in files]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
        frame.to_csv(path, index=False)
    options = {"calibration": paths[0], "workdir": tmp_path / "alice" / "scratch"}
    model = ps.condense(rng.normal(size=(300, 2)), **options)
    frame.loc[7, "a"] = 50
    frame.to_csv(paths[-1], index=False)
    write_report(model, tmp_path / "report.html", paths, gap=2)
    text = (tmp_path / "report.html").read_text("utf-8")
    assert f"<dd>{', '.join(shown)}</dd>" in text and f"row 7 of {shown[-1]}" in text
    assert not re.search(f"alice|bob|scratch|{re.escape(tmp_path.name)}", text)


@no_figures
def test_the_page_and_info_name_a_remote_cluster(tmp_path):
    cluster = {
        "rows": 1200,
        "share": 0.02,
        "columns": [ODD, "b"],
        "examples": [7, 90],
        "group": None,
    }
    model = model_of([[0.0, 0.0]], [0.0], 1.0, stats={"remote_clusters": [cluster]})
    model.save(tmp_path / "model.h5")
    page = page_of(tmp_path, None, model)
    for text in (text_of(page, "remote"), run("info", tmp_path / "model.h5").out):
        assert "About 1,200 training rows (2%)" in text and f"in {ODD}, b; see rows 7, 90" in text
    assert "<i " not in page


@no_figures
def test_the_page_and_info_say_why_an_interval_lies_off_the_rate(rng, tmp_path):
    model = ps.fit(rng.normal(size=(600, 2)), contamination=0.05)
    model.save(tmp_path / "model.h5")
    reason = text_of(page_of(tmp_path, None, model), "interval")
    assert "declared to be anomalies" in reason and reason in run("info", tmp_path / "model.h5").out


def test_refusals_write_nothing(tmp_path, monkeypatch):
    model, data = model_of([[0.0]], [0.0], 1), write_table(tmp_path / "rows.h5", np.ones((5, 1)))
    with pytest.raises(ps.InputError, match="also an input"):
        write_report(model, data, data)
    with pytest.raises(ps.InputError, match="web page"):
        write_report(model, tmp_path / "report.csv", data)
    with pytest.raises(ps.InputError, match="give at least"):
        write_report(model, tmp_path / "report.html", data, memory="1MB")
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(ps.InputError, match=r"\[report\] extra"):
        write_report(model, tmp_path / "report.html")
    assert list(tmp_path.iterdir()) == [data]
