"""Float models and data: the hub, files and the bundled examples."""
