"""Run the benchmarks of single parts, one after another: `python -m tests.bench [NAME...]`.

Each also runs by itself, with its own options, as `python -m tests.bench.NAME`.
"""

import subprocess
import sys
from pathlib import Path


def benchmarks():
    modules = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [each.stem for each in modules if '\nif __name__ == "__main__":' in each.read_text()]


def main(names):
    known, failed = benchmarks(), []
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"No benchmark is named {unknown[0]}: choose from {', '.join(known)}")
    for name in names or known:
        print(f"\n## {name}", flush=True)
        if subprocess.call([sys.executable, "-m", f"{__package__}.{name}"]):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
