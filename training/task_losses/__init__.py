"""The default losses of the recipes whose tasks are not images."""
