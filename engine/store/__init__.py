"""The module names that pickled `DiskStore` objects may refer to. The code is in `sources`."""

import sys

from kvferry.engine.sources.disk import folder, format, store
from kvferry.engine.sources.entries import catalog, scheme

_OLD_NAMES = {"catalog": catalog, "disk": store, "folder": folder, "format": format, "scheme": scheme}
sys.modules.update({f"{__name__}.{name}": module for name, module in _OLD_NAMES.items()})
globals().update(_OLD_NAMES)
