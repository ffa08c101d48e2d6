"""Print pip requirements: what users install at its lower bounds, and what the tests add."""

import tomllib
from pathlib import Path

# On Python 3.11 anndata needs pandas 2, so it is tested here, and pandas 3 in the main environment.
INSTEAD_OF_NEWEST_PANDAS = ["anndata"]

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for_users = list(project["dependencies"])
for name in extras.keys() - {"test", "lint", "bench", "docs", "s3", "gcs"}:
    for_users += extras[name]

pinned = {requirement.replace(">=", "==") for requirement in for_users if ">=" in requirement}
left_out = (project["name"], "pandas")
for_tests = [requirement for requirement in extras["test"] if not requirement.startswith(left_out)]
print(*sorted(pinned), *for_tests, *INSTEAD_OF_NEWEST_PANDAS, sep="\n")
