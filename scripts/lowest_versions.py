"""Print pip requirements: what users install at its lower bounds, and what the tests add."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
of_users = [project["dependencies"], *(extras[name] for name in extras.keys() - {"test", "lint"})]
pinned = {one.replace(">=", "==") for group in of_users for one in group if ">=" in one}
print(*sorted(pinned), *(one for one in extras["test"] if project["name"] not in one), sep="\n")
