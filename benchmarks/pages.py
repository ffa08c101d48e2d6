"""Runs the benchmarks that a page of figures names, and writes their tables into it.

python benchmarks/pages.py PAGE [WORD ...]     only the commands that hold one of the words

A table lies between the lines `<!-- race.py ARGUMENTS -->` and `<!-- end -->`. Arguments may name
environment variables: $FOLDER for generated tables, $WIDE for those of `wide_rows.py`, and $BEFORE
for a checkout of the first release.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

TABLE = re.compile(r"^<!-- (\w+\.py.*) -->\n(?s:.*?)^<!-- end -->$", re.MULTILINE)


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
    for command in TABLE.findall(page.read_text()):
        if any(word in command for word in words or [""]):
            new = f"<!-- {command} -->\n{table_of(command)}\n<!-- end -->"
            text = page.read_text()
            old = next(found for found in TABLE.finditer(text) if found[1] == command)
            page.write_text(text[: old.start()] + new + text[old.end() :])


if __name__ == "__main__":
    refresh(Path(sys.argv[1]), sys.argv[2:])
