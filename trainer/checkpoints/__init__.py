"""Checkpoints: flat dicts of arrays on Orbax, with checksums, a manifest and retention."""
