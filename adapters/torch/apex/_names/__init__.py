"""A folder for `sys.path`, which child processes inherit."""
