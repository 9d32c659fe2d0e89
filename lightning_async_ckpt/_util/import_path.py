import os
import sys
from pathlib import Path


def import_path_variables() -> dict[str, str]:
    """For a new Python. The trainer's path finds this package even where it is not installed."""
    home = Path(os.path.abspath(__file__)).parents[2]
    return {"PYTHONPATH": os.pathsep.join([*filter(None, map(str, sys.path)), str(home)]), "PYTHONSAFEPATH": "1"}
