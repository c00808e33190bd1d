"""The only importer of Torch-TensorRT and TensorRT. ``activation`` and ``availability`` load without them."""
