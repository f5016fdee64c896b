"""`python list_dependencies.py EXTRA...` prints the requirements in ./pyproject.toml, including those extras.

The Dockerfiles use it to install dependencies in a layer that does not depend on the source code.
"""

import sys
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    print(*project["dependencies"], sep="\n")
    for extra in sys.argv[1:]:
        print(*project["optional-dependencies"][extra], sep="\n")
