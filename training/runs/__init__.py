"""The infrastructure of a run: callbacks, directory, TensorBoard log and checkpoints."""
