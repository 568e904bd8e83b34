"""The components that all grid envs share: physics, task, objective and episodes."""
