"""The gRPC and HTTP servers: thin translations onto the router."""
