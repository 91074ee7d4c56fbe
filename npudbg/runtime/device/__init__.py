"""What happens on a device when a task starts and ends: values, faults, injection and sampling."""
