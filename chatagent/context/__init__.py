"""The context policy: which messages a model request contains."""
