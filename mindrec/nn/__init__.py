"""Torch modules. Tensors and integer codes only."""
