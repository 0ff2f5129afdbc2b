"""What client, router and workers agree on: requests, the gRPC contract and the channel."""
