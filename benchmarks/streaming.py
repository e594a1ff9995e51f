"""Peak memory of `symnet eval --data` against the number of rows: python -m benchmarks.streaming [--quick]."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FORMULA = "x^2/y + sqrt(y)"
PATTERN_ROWS = 10_000
# The largest run may need this much more memory than the smallest.
ALLOWED_GROWTH = 1.1


def write_table(path: Path, rows: int) -> None:
    points = np.random.default_rng(0).uniform(0.1, 10, (PATTERN_ROWS, 2))
    pattern = "".join(f"run {row},{x:.6f},{y:.6f}\n" for row, (x, y) in enumerate(points))
    with path.open("w") as file:
        file.write("label,x,y\n")
        file.writelines(pattern for _ in range(rows // PATTERN_ROWS))


def peak_megabytes(table: Path, rows: int) -> float:
    """Run the command, check that every row came out, and give its peak resident memory."""
    command = [sys.executable, "-m", "symnet", "eval", FORMULA, "--data", str(table)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        lines = sum(1 for _ in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    if status or lines != rows + 1:
        sys.exit(f"{' '.join(command)} wrote {lines:,} lines for {rows:,} rows, with wait status {status}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="stop at 200,000 rows")
    sizes = (100_000, 200_000) if parser.parse_args().quick else (100_000, 1_000_000, 10_000_000)
    peaks = []
    print(f"{'rows':>12}{'file, MB':>12}{'peak, MB':>12}")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.csv"
        for rows in sizes:
            write_table(table, rows)
            peaks.append(peak_megabytes(table, rows))
            print(f"{rows:>12,}{table.stat().st_size / 1e6:>12.0f}{peaks[-1]:>12.0f}", flush=True)
    print(f"peak at {sizes[-1]:,} rows over peak at {sizes[0]:,}: {peaks[-1] / peaks[0]:.3f}")
    if peaks[-1] > ALLOWED_GROWTH * peaks[0]:
        sys.exit("memory grows with the number of rows")


if __name__ == "__main__":
    main()
