"""Complete models. Importing one imports transformers."""
