"""Experiments, and everything that runs one: loading, the loop, the workdir, evaluation."""
