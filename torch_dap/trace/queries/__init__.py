"""The work behind the methods of `reader.Trace`."""
