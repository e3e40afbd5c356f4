"""A whole federation on one machine: partitions, controls, comparisons and the membership inference audit."""
