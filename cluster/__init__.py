"""Settings, the Serve application and the `volery` command. Its flags are public; its modules are not."""
