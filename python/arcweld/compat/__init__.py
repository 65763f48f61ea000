"""Other libraries' signatures on Arcweld's kernels: change one import."""
