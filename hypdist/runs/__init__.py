"""The run folder and exports."""
