"""Access to chat models: specs, servers, request adaptation, streaming and error translation."""
