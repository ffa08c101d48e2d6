"""Looking at a finished model from outside: `verify` checks its promises, the report shows it."""
