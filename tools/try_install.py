"""Uses the fastctr that this Python has installed, outside the checkout and with no compiler on PATH."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = [
    "bench --quick --batch 64",
    "train clicks.csv --model deepfm --label click --epochs 2 --out run",
    "predict run clicks.csv --out scores.csv",
]
ROWS = 400


def main() -> None:
    programs = Path(sys.executable).parent
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with tempfile.TemporaryDirectory() as folder:
        rows = "".join(f"s{n % 4},d{n % 3},{int(n % 4 == 0)}\n" for n in range(ROWS))
        Path(folder, "clicks.csv").write_text(f"site,device,click\n{rows}")
        for command in COMMANDS:
            print("== fastctr", command, flush=True)
            words = [str(programs / "fastctr"), *command.split()]
            subprocess.run(words, cwd=folder, env=environment | {"PATH": str(programs)}, check=True)
        scores = list(map(float, Path(folder, "scores.csv").read_text().split()[1:]))
    if len(scores) != ROWS or scores[0] <= scores[1]:
        raise SystemExit("the model did not learn which site is clicked")


if __name__ == "__main__":
    main()
