"""Code mode: the model writes a program that calls the other tools."""
