"""What the overhead benchmarks are built from: an upstream, a load generator and the contenders."""
