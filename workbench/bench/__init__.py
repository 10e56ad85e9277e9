"""`workbench bench`: times operators and models against the installed peer runtimes."""
