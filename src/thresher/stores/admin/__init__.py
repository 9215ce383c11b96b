"""What operators read and change: status, charts, dead letters, pauses and renames."""
