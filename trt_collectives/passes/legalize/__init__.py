"""Puts ops into forms that Torch-TensorRT converts."""
