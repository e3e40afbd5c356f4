"""Other software that the benchmarks compare with."""
