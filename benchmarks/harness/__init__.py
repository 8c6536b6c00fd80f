"""Server processes, cluster control and fake models, shared by the benchmarks and the tests."""
