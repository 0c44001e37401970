"""The tests, the benchmarks and the validation scripts."""
