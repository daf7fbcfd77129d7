"""Hardware for machines that have none: stand-in vendor libraries, and a fake sysfs."""
