"""What a job keeps: its folder, the state for the next run, and the record for people."""
