"""Agent files: weights and JSON settings. Nothing is unpickled, and no file can cause an import."""
