"""`trainer merge` beside mergekit, on three files of 512 MiB: merging.py [PATH/TO/mergekit-pytorch].

mergekit pins its own dependencies, so install it in another environment.
"""

import sys
import tempfile
from pathlib import Path

import torch
from everyday import measure_process
from safetensors import safe_open
from safetensors.torch import save_file
from workloads import machine, print_table


def main(folder):
    paths = [folder / f"{name}.safetensors" for name in "abc"]
    for path in paths:
        save_file({f"block.{i}.weight": torch.randn(2048, 2048) for i in range(32)}, path)
    ours = (sys.executable, "-m", "trainer", "merge", *paths, "--out", folder / "ours.safetensors")
    jobs = {"trainer merge, ties": (*ours, "--method", "ties", "--base", paths[0]), "trainer merge": ours}
    if sys.argv[1:]:
        models = "".join(f"  - model: {path}\n    parameters: {{weight: 1.0}}\n" for path in paths)
        (folder / "merge.yml").write_text(f"merge_method: linear\nmodels:\n{models}")
        jobs["mergekit-pytorch"] = (sys.argv[1], folder / "merge.yml", folder / "theirs")
    best = {}
    for name, job in jobs.items():
        rounds = 1 if "ties" in name else 3
        best[name] = min(measure_process(*job)[:2] for _ in range(rounds))
    for theirs in folder.glob("theirs/*.safetensors"):
        results = [safe_open(path, "pt").get_tensor("block.9.weight") for path in (folder / "ours.safetensors", theirs)]
        torch.testing.assert_close(*results)
    print(machine(), end="\n\n")
    print_table(
        ["whole process", "seconds", "peak MiB"],
        [[name, f"{s:.1f}", f"{peak:,.0f}"] for name, (s, peak) in best.items()],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
