"""Settings, the Serve application and the `volery` command. The modules are internal."""
