"""A backend for tests, as strict as a chip that compiles one program for each shape."""
