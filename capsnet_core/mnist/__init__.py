"""The CapsNet paper's experiments on MNIST. Run them with `python -m capsnet_core.mnist`."""
