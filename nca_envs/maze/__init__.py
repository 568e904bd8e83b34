"""NCA/Maze-v0: mark the path between two endpoints of a generated maze."""
