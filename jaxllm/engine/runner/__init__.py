"""Running a plan on the device."""
