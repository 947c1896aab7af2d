"""The module names that pickled `DiskStore` objects may refer to. The code is in `sources.disk`."""

import sys

from kvferry.engine.sources.disk import catalog, folder, format, scheme, store

_OLD_NAMES = {"catalog": catalog, "disk": store, "folder": folder, "format": format, "scheme": scheme}
sys.modules.update({f"{__name__}.{name}": module for name, module in _OLD_NAMES.items()})
globals().update(_OLD_NAMES)
