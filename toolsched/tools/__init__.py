"""Tools: how they are declared, given their arguments, run and rendered."""
