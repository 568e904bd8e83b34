"""The pattern task: starting from noise, every cell must converge to its label."""
