"""Runs the benchmarks that a page of figures names, and writes their tables into it.

python benchmarks/pages.py PAGE [WORD ...]     only the commands that hold one of the words

A table lies between the lines `<!-- race.py ARGUMENTS -->` and `<!-- end -->`. Arguments may name
environment variables: $FOLDER for generated tables, and $WIDE for those of `wide_rows.py`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

COMMAND = re.compile(r"^<!-- (\w+\.py.*) -->$", re.MULTILINE)


def fill(page, name, text):
    """Put `text` between the page's comments `name` and `end`."""
    before, opening, rest = page.read_text("utf-8").partition(f"<!-- {name} -->")
    _, closing, after = rest.partition("<!-- end -->")
    if not closing:
        raise SystemExit(f"{page} has no place for {name}.")
    page.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{after}", "utf-8")


def table_of(command):
    """What a benchmark prints, less its indented remarks. All of it is shown as it comes."""
    script, *arguments = map(os.path.expandvars, command.split())
    call = [sys.executable, "-u", str(Path(__file__).with_name(script)), *arguments]
    lines = []
    with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            lines += [] if line.startswith(" ") else [line]
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return "".join(lines).strip()


def refresh(page, words):
    for command in COMMAND.findall(page.read_text("utf-8")):
        if any(word in command for word in words or [""]):
            fill(page, command, table_of(command))


if __name__ == "__main__":
    refresh(Path(sys.argv[1]), sys.argv[2:])
