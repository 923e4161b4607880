"""Array routines that NumPy lacks. Each is a ufunc in C, and has its NumPy definition here."""
