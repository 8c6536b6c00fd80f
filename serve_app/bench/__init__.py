"""The load generator of `headrace bench` and of the scripts in benchmarks/."""
