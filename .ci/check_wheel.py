"""Fail unless a wheel holds all of the package but the core's sources.

The tests run on an editable install, and would not miss a header that devices compile at run time.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILED_AT_INSTALL = "xentcli/backends/cpu/core/"

with tempfile.TemporaryDirectory() as folder:
    # Without CMake, since the editable install has shown that the core builds.
    options = ["--quiet", "--no-deps", "-Cwheel.cmake=false", "-Cwheel.platlib=true", f"--wheel-dir={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, ROOT], check=True)
    (wheel,) = Path(folder).iterdir()
    shipped = set(zipfile.ZipFile(wheel).namelist())

sources = (path for pattern in ("*.py", "*.h", "py.typed") for path in (ROOT / "xentcli").rglob(pattern))
needed = {path.relative_to(ROOT).as_posix() for path in sources}
if missing := sorted(name for name in needed - shipped if not name.startswith(COMPILED_AT_INSTALL)):
    sys.exit(f"the wheel lacks {', '.join(missing)}")
