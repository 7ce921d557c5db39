"""Import and export of threads, with one module per format in `importers` and `exporters`."""
