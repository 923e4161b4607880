"""Array routines that NumPy lacks. Each is a ufunc in C, and has a plain NumPy twin here."""
