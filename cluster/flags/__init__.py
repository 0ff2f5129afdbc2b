"""From a command line and its config file to `Settings`, in Volery's words or in vLLM's."""

from volery.cluster.flags.own import add_flags, settings_from_flags
from volery.cluster.flags.parser import Parser, without_keys

__all__ = ["Parser", "add_flags", "settings_from_flags", "without_keys"]
