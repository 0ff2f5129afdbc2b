"""Makes volery-client's modules part of `volery`, unless the server's package has them.

The two packages share no file, so removing or upgrading one cannot break the other: the client's
copy is in volery_client/volery. Type checkers do not run this, and follow volery_client.pth there.
"""

from importlib.util import find_spec
from pathlib import Path
from pkgutil import extend_path

_COPY = Path(__file__).parents[1] / "volery_client" / "volery"

__path__ = [folder for folder in extend_path(__path__, __name__) if Path(folder) != _COPY]
_servers = find_spec("volery.client")
if not (_servers and _servers.origin):  # a folder that an uninstall left behind has no origin
    __path__.append(str(_COPY))
