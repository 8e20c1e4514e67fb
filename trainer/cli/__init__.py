"""The command line, one file for each command. JAX is imported only once one runs."""
