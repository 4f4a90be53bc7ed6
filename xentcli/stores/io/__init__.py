"""Moving bytes to and from disks and object stores."""
