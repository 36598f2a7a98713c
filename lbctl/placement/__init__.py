"""Where a flow goes, as pure functions: matching, hashing, tables and their history."""
