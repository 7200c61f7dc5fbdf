"""Live readings from NVML, sysfs and the host. Starts no process."""
