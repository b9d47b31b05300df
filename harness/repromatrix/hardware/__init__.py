"""GPUs and drivers: what each supports, and which this host has."""
