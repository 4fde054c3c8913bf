"""Ferrule on ONNX Runtime."""
