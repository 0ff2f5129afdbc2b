"""The contracts between client, router and workers. Only the gRPC stubs here are public."""
