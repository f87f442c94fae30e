"""`tw.Fortran`."""
