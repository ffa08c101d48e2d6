"""Photograph the top of a report on a made-up night of some pumps. It needs Chromium.

Usage: python scripts/plot_report.py [OUTPUT.png] [--pumps N] [--height PIXELS]
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import pdd_stream as ps
from pdd_stream.runtime.files import atomic_path

README_IMAGE = Path(__file__).resolve().parent.parent / "docs" / "images" / "report.png"
ROWS_A_DAY = 288


def readings(rng, pumps, start, days):
    """Five-minute readings of pumps whose sensors all follow a daily load."""
    times = pd.date_range(start, periods=days * ROWS_A_DAY, freq="5min")
    rows = pd.MultiIndex.from_product([times, range(1, pumps + 1)], names=["time", "pump"])
    frame = rows.to_frame(index=False)
    hours = frame.time.dt.hour + frame.time.dt.minute / 60
    load = np.sin(2 * np.pi * (hours + frame.pump) / 24) + rng.normal(0, 0.08, len(frame))
    sensors = {"flow": (120, 30), "pressure": (6, 1), "current": (40, 8), "speed": (1450, 200)}
    for name, (usual, swing) in (sensors | {"heat": (62, 6), "vibration": (2, 0.5)}).items():
        frame[name] = usual + swing * (load + rng.normal(0, 0.05, len(frame)))
    return frame.assign(pump="pump " + frame.pump.astype(str))


def bad_night(rng, pumps):
    """A bearing wears, a pipe leaks, a sensor jumps, and one pump falls silent."""
    night = readings(rng, pumps, "2026-03-09 12:00", 1)

    def during(pump, start, end):
        return (night.pump == f"pump {pump}") & night.time.between(start, end)

    worn = during(2, "2026-03-10 01:30", "2026-03-10 04:10")
    night.loc[worn, ["vibration", "heat"]] += np.linspace([0.2, 1], [1.1, 9], worn.sum())
    night.loc[during(1, "2026-03-09 19:05", "2026-03-09 19:50"), "pressure"] -= 1.1
    night.loc[during(3, "2026-03-09 22:40", "2026-03-09 22:45"), "current"] += 5
    return night[~during(3, "2026-03-10 06:00", "2026-03-10 08:30")]


def photograph(page, height):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        raise SystemExit("Chromium is not installed.")
    picture = page.with_suffix(".png")
    flags = ["--headless", "--hide-scrollbars", "--disable-background-networking"]
    flags += ["--disable-component-update", f"--user-data-dir={page.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--window-size=1000,{height + 200}", f"--screenshot={picture}"]
    subprocess.run([browser, *flags, page.as_uri()], check=True, capture_output=True)
    with Image.open(picture) as image:
        return image.convert("RGB").crop((0, 0, 1000, height))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", default=README_IMAGE)
    parser.add_argument("--pumps", type=int, default=3)
    parser.add_argument("--height", type=int, default=900)
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    history = readings(rng, options.pumps, "2026-03-02", max(21 // options.pumps, 1))
    model = ps.fit(ps.open_table(history, index="time", group="pump"), false_alarm_rate=0.002)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "report.html"
        ps.write_report(model, page, bad_night(rng, options.pumps), gap="30min")
        size, picture = page.stat().st_size, photograph(page, options.height)
    with atomic_path(options.output) as partial:
        picture.quantize(256).save(partial, "png", optimize=True)
    print(f"Wrote {options.output}, of a page of {size / 1000:,.0f} kB.")


if __name__ == "__main__":
    main()
