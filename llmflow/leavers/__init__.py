"""What leavers need of every other package: readmission, erasure, and the download of what is held."""
