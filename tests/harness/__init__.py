"""What every op's tests share. Listing an op in `harness.ops` puts it through `test_hazards.py`."""
