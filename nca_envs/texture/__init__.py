"""The texture task: starting from noise, the grid must take on the statistics of an image."""
