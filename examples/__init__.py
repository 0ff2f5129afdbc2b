"""Example pipelines. They ship with the package, as `volery demo` serves one."""
