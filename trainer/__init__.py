"""Train PyTorch networks through hooks, one registry and a native engine."""

import os

import lazy_loader

# With EAGER_IMPORT set, lazy_loader would import the hooks at once, before the names that they import from here exist.
_eager_import = os.environ.pop("EAGER_IMPORT", None)
# The names in `__init__.pyi` are imported when first used, so that `trainer --help` and `trainer get` need no torch.
__getattr__, _, _stub_names = lazy_loader.attach_stub(__name__, __file__)
if _eager_import is not None:
    os.environ["EAGER_IMPORT"] = _eager_import

# `from trainer import *` leaves these modules out, since some of them need optional packages.
_SUBMODULES = ("estimators", "experiments", "hooks", "mergers", "preprocessors", "scorers")
__all__ = [name for name in _stub_names if name not in _SUBMODULES]


def __dir__() -> list[str]:
    return __all__
