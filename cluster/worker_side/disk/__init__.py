"""The disk tier's I/O. `worker/scheduling/disk_planner.py` makes its decisions."""
