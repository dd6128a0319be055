"""The part inside the debuggee: it starts the engine, stops threads and serves views."""
