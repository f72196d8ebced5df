"""What each command does, in a module or package of its name.

Nothing here prints or knows of the command line. It returns values and raises relume's errors.
"""
