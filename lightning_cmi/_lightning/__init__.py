"""Everything that knows Lightning, apart from the callbacks themselves."""
