"""Print pip constraints that pin what users install to the lower bounds in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
groups = [project["dependencies"], *(extras[name] for name in extras if name != "test")]
bounds = (re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", one) for group in groups for one in group)
print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")
