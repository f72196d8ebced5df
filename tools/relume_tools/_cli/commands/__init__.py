"""One module for each command, which parses its arguments, calls the work and prints.

Every start imports all of these modules, so each imports its work only when it runs.
"""
