"""Writes a table whose target has outliers, and a clean one to judge models by.

    python examples/outliers.py
    trainer train robust_regression data.path=noisy.csv data.target=y \\
        data.eval_paths.clean=clean.csv

Add model.alpha=2 to see what the outliers do to squared error.
"""

import numpy as np


def write(path, rows, outliers, seed):
    random = np.random.default_rng(seed)
    a, b, c = random.uniform(-2, 2, (3, rows))
    y = np.sin(2 * a) + b * c + random.normal(0, 0.1, rows)
    y += (random.random(rows) < outliers) * random.uniform(5, 25, rows)
    np.savetxt(path, np.c_[a, b, c, y], "%.4f", ",", header="a,b,c,y", comments="")


if __name__ == "__main__":
    write("noisy.csv", rows=4000, outliers=0.1, seed=0)
    write("clean.csv", rows=1000, outliers=0, seed=1)
