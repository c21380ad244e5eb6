"""Multi-interest recommendation by capsule routing."""

import lazy_loader

# `__init__.pyi` lists the public names. They are imported on first use, as torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")
