"""Agents in forms that run without Python: a live web page, and ONNX."""
