"""What `hypdist plan` and `hypdist doctor` find out before a run."""
