"""Trees, paths, weight params, the train state, summaries and errors."""
